"""Detection of objects, as boxes."""

from stoker.family import Option

OPTIONS = {
    "min_score": Option("leave out the boxes below this.", "float", least=0, most=1),
    "draw": Option(
        "also write the images, with the boxes above --min-score, or else 0.5.", "folder"
    ),
}
