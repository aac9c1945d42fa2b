"""What training has changed in a model beside its weights, such as an annealed temperature."""

from stoker.runs.folder import RunFolder
from stoker.state.attributes import Changes
from stoker.state.weights import load_weights


def saved_attributes(folder: RunFolder) -> Changes | None:
    if not folder.attributes.exists() and folder.is_intact(folder.attributes, folder.read()):
        return None
    changes: Changes = load_weights(folder.verified(folder.attributes))["changes"]
    return changes
