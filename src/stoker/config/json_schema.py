"""The JSON Schema with which editors complete and check a config.

It is draft 7, which they all know. Rules that span several keys are left to `stoker check`.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from stoker.config.components import Component
from stoker.config.experiments import Range, SweepOptions
from stoker.config.keys import (
    COMPOSING,
    Families,
    Forms,
    Key,
    Keys,
    Schema,
    bare_forms,
    is_open,
    keys_of,
    named_options,
    own_keys,
    shared_keys,
    summary,
)
from stoker.config.section import Section

_CODE: Schema = {"type": "string", "pattern": r"^.+:[^\s:/\\]+$"}  # file.py:Name, a.module:Name
_LINK: Schema = {"same_as": {"type": "string", "description": COMPOSING["same_as"].meaning}}


def json_schema(families: Families, of_code: Sequence[Any]) -> Schema:
    """`of_code` are the schemas of which a task that names code has one. Only the code tells."""
    writer, shared = _Writer(), shared_keys(families)
    own = {name: own_keys(family) for name, family in families.items()}
    varying = dict.fromkeys(name for keys in own.values() for name in keys)
    properties = writer.properties(shared | COMPOSING)
    properties["sweep"] = {"description": shared["sweep"].meaning, **writer.sweep(shared | varying)}

    def keys_for(family: Any) -> Schema:
        narrowed = {key: (shared | own_keys(family)).get(key) for key in varying}
        known = {key: value for key, value in narrowed.items() if value}
        return {"properties": dict.fromkeys(narrowed, False) | writer.properties(known)}

    def rule_for(family: Any) -> Schema:
        whole = writer.whole(shared | own_keys(family), family.defaults)
        return keys_for(family) | {"if": _lacking("extends"), "then": whole}

    rules = [{"if": _is_task(_matching([k])), "then": rule_for(v)} for k, v in families.items()]
    rules.append({"if": _is_task(_CODE), "then": {"anyOf": list(map(rule_for, of_code))}})
    of_any_task = list(map(keys_for, families.values()))
    rules.append({"if": _lacking("task"), "then": {"required": ["extends"], "anyOf": of_any_task}})
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "Stoker config",
        "type": "object",
        "properties": properties | {key: {} for key in varying},
        "additionalProperties": False,
        "allOf": rules,
        "definitions": writer.definitions,
    }


class _Writer:
    """Defines each section once. No key is required there, as another file may give it."""

    def __init__(self) -> None:
        self.definitions: dict[str, Schema] = {
            "same_as": _closed({}) | {"required": ["same_as"]},
        }

    def properties(self, keys: Mapping[str, Key]) -> Schema:
        return {
            name: ({"description": key.meaning} if key.meaning else {})
            | ({} if key.default is None else {"default": key.default})
            | self._value(key.forms)
            for name, key in keys.items()
        }

    def sweep(self, keys: Iterable[str]) -> Schema:
        is_range = {"anyOf": [{"required": ["min"]}, {"required": ["max"]}]}
        values = {"type": ["array", "object"], "if": is_range, "then": self._mapping(Range)}
        return {
            "anyOf": [{"type": ["object", "null"]}, {"const": "auto"}],
            "properties": {**self._mapping(SweepOptions)["properties"], **_LINK},
            "patternProperties": {
                rf"^({'|'.join(keys)})(\.|$)": {"anyOf": [{"type": "array"}, values]}
            },
            "additionalProperties": False,
        }

    def whole(self, keys: Keys, defaults: Mapping[str, Any]) -> Schema:
        """What holds for a mapping that has nothing to inherit, but for its task's defaults."""
        rules = {
            name: rule
            for name, key in keys.items()
            if (rule := self._whole_value(key.forms, defaults.get(name)))
        }
        required = [name for name, key in keys.items() if key.is_required and name not in defaults]
        return ({"required": required} if required else {}) | (
            {"properties": rules} if rules else {}
        )

    def _whole_value(self, forms: Forms, default: Any = None) -> Schema:
        rule: Schema = {}
        mappings: list[tuple[Schema, Schema]] = []
        for form in forms:
            match form:
                case {"items": items} if inner := self._whole_value(items["anyOf"]):
                    rule["items"] = inner
                case {"additionalProperties": {"anyOf": values}}:
                    mappings.append((form, {"additionalProperties": self._whole_value(values)}))
                case {"section": section}:
                    mappings.append((form, self._whole_section(section, default)))
        if len(mappings) > 1:
            then: Schema = {"anyOf": [{"allOf": [self._form(f), each]} for f, each in mappings]}
        else:
            then = next((each for _, each in mappings if any(each.values())), {})
        return rule | ({"if": _lacking("same_as"), "then": then} if then else {})

    def _whole_section(self, section: type[Section], default: Any) -> Schema:
        if not issubclass(section, Component) or default is None:
            return self.whole(keys_of(section), default if isinstance(default, dict) else {})
        # The type is the task's default, which may depend on the data.
        options = [*named_options(section).values(), *section.open_names.values()]
        untyped = {"anyOf": [self._options(section, each) for each in dict.fromkeys(options)]}
        return {"if": _lacking("type"), "then": untyped}

    def _value(self, forms: Forms) -> Schema:
        constants = list(dict.fromkeys(form["const"] for form in forms if "const" in form))
        others = [self._form(form) for form in forms if "const" not in form]
        if {} in others:
            return {}
        takes_link = any("section" in form or "additionalProperties" in form for form in forms)
        link = [] if takes_link else [{"$ref": "#/definitions/same_as"}]
        return {"anyOf": [*others, *([{"enum": constants}] if constants else []), *link]}

    def _form(self, form: Schema) -> Schema:
        match form:
            case {"items": {"anyOf": items}}:
                return form | {"items": self._value(items)}
            case {"additionalProperties": {"anyOf": values}}:
                return form | {"properties": _LINK, "additionalProperties": self._value(values)}
            case {"section": section}:
                name = _title(section)
                if name not in self.definitions:
                    self.definitions[name] = self._section(section)
                return {"$ref": f"#/definitions/{name}"}
        return form

    def _section(self, section: type[Section]) -> Schema:
        if issubclass(section, Component):
            return self._component(section)
        bare = [form for form in bare_forms(section) if "section" not in form]
        mapping = self._mapping(section)
        return {"anyOf": [self._value(bare), mapping]} if bare else mapping

    def _mapping(self, section: type[Section]) -> Schema:
        mapping = _closed(self.properties(keys_of(section)))
        return mapping | {"additionalProperties": is_open(section)}

    def _component(self, component: type[Component]) -> Schema:
        built_in = named_options(component)
        options = {**built_in, **component.open_names}
        offered = [{"const": name, "description": summary(built_in[name])} for name in built_in]
        spelt = [_matching(options)] if options else []
        code = [_CODE] if component.takes_code else []
        names = {"type": "string", "anyOf": [*offered, *spelt, *code]}
        mapping = self._mapping(component)
        mapping["properties"]["type"] |= names
        rules = [
            {
                "if": {"required": ["type"], "properties": {"type": _built_in(options, each)}},
                "then": self._options(component, each),
            }
            for each in dict.fromkeys(options.values())
        ]
        mapping |= {"allOf": rules} if rules else {}
        return {"anyOf": [names, mapping]}

    def _options(self, component: type[Component], options: type[Section]) -> Schema:
        name = f"{_title(component)}.{options.__name__}"
        if name not in self.definitions:
            mapping = self._mapping(options)
            mapping["properties"] |= {key: {} for key in component.model_fields}
            self.definitions[name] = mapping
        return {"$ref": f"#/definitions/{name}"}


def _title(section: type[Section]) -> str:
    """Two families may each have a section of one name."""
    return f"{section.__module__.removeprefix('stoker.')}.{section.__name__}"


def _closed(properties: Schema) -> Schema:
    return {"type": "object", "properties": properties | _LINK, "additionalProperties": False}


def _lacking(key: str) -> Schema:
    return {"type": "object", "not": {"required": [key]}}


def _is_task(name: Schema) -> Schema:
    typed = {"type": "object", "required": ["type"], "properties": {"type": name}}
    return {"required": ["task"], "properties": {"task": {"anyOf": [name, typed]}}}


def _built_in(options: Mapping[str, type[Section]], chosen: type[Section]) -> Schema:
    return _matching(name for name in options if options[name] is chosen) | {"not": _CODE}


def _matching(names: Iterable[str]) -> Schema:
    """In any case, for which JSON Schema has no flag. Capitals stand for any text."""

    def spell(part: re.Match[str]) -> str:
        text = part[0]
        if text.isupper():
            return "[0-9]+" if text == "K" else ".*"
        return f"[{text}{text.upper()}]" if text.islower() else re.escape(text)

    spellings = (re.sub(r"[A-Z]+|[a-z.+]", spell, name) for name in names)
    return {"type": "string", "pattern": f"^({'|'.join(spellings)})$"}
