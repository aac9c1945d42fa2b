"""Cross-modal retrieval: two views of each item, embedded so that pairs lie close."""

from stoker.family import Option

OPTIONS = {
    "gallery": Option(
        "the items to search. [default: the other view, or the run's held-out items]", "input"
    ),
    "top": Option("items a query. [default: 10]", "int", "N", least=1),
}
