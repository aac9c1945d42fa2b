"""Text on its way to a terminal, which would obey the control characters in a label or a name."""

import logging
import re

# Controls but for the line break and the tab, marks that reorder a line, and undecodable bytes.
_CONTROLS = re.compile(r"[\0-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def escaped(message: str) -> str:
    """With its control characters spelled out, as in `\\x1b`. It keeps its lines."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], message)


def printable(text: str) -> str:
    """For a cell of a table: with line breaks and all that has no width spelled out too."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


class EscapingHandler(logging.Handler):
    """The first handler of Stoker's logger. The others, a program's own too, get what it leaves."""

    def emit(self, record: logging.LogRecord) -> None:
        record.msg, record.args = escaped(record.getMessage()), None
        logger, spare = logging.getLogger("stoker"), logging.lastResort
        is_alone = logger.handlers == [self] and not (logger.propagate and logging.root.handlers)
        if is_alone and spare and record.levelno >= spare.level:
            spare.handle(record)  # as logging would, were this handler not here
