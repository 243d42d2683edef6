"""Matches data whose classes are WordNet ids to the outputs of an ImageNet-1k model."""

from collections.abc import Sequence

from toughen.errors import import_optional

_CLASS_COUNT = 1000
_MIN_MATCHING_NAME_FRACTION = 0.9  # libraries spell a few names differently


def find_wordnet_ids(
    data_classes: Sequence[str], output_count: int, model_classes: Sequence[str] | None
) -> tuple[str, ...] | None:
    """Return the WordNet id of each output of a model, or None unless it is an ImageNet-1k model.

    Args:
        data_classes: The data's classes, which are WordNet ids.
        output_count: The model's number of outputs. TensorFlow's models begin with an additional
            class, "background".
        model_classes: The model's own names. Without them, the usual order is assumed.

    Raises:
        InputError: If timm, which has the list of ids, is not installed.
    """
    if output_count not in (_CLASS_COUNT, _CLASS_COUNT + 1):
        return None
    if len(data_classes) == output_count and model_classes is None:
        return None  # the labels already follow the outputs
    info = import_optional("timm.data", "timm").ImageNetInfo()
    ids = tuple(info.label_names())
    if model_classes is not None:
        pairs = zip(model_classes[-_CLASS_COUNT:], ids, strict=False)
        match_count = sum(
            name.partition(",")[0].replace("_", " ").lower()
            in info.label_name_to_description(wordnet_id, detailed=True).lower()
            for name, wordnet_id in pairs
        )
        if match_count < _MIN_MATCHING_NAME_FRACTION * _CLASS_COUNT:
            return None
    if not set(data_classes) <= set(ids):
        return None
    return ids if output_count == _CLASS_COUNT else ("background", *ids)
