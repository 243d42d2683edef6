"""Matches the keys of a checkpoint to those of a model, when either was inside a wrapper."""

import re
from collections import Counter
from collections.abc import Iterator

from torch import Tensor

# The components that DataParallel and `torch.compile` insert, at any depth.
_WRAPPER_COMPONENT = re.compile(r"(?<![^.])(module|_orig_mod)\.")


def rename_keys(state_dict: dict[str, Tensor], model_keys: list[str]) -> dict[str, Tensor]:
    """Rename the keys of `state_dict` to `model_keys`, where they differ only by wrappers.

    Returns:
        The same tensors under the renaming that matches most of `model_keys` without collisions.
    """
    expected_keys = set(model_keys)
    best_keys = list(state_dict)
    for unwrapped_model_keys in _generate_unwrapped_keys(model_keys):
        to_model_key = dict(zip(unwrapped_model_keys, model_keys, strict=True))
        for unwrapped_saved_keys in _generate_unwrapped_keys(list(state_dict)):
            keys = [to_model_key.get(key, key) for key in unwrapped_saved_keys]
            is_unique = len(set(keys)) == len(keys)
            match_count = len(expected_keys.intersection(keys))
            if is_unique and match_count > len(expected_keys.intersection(best_keys)):
                best_keys = keys
    return dict(zip(best_keys, state_dict.values(), strict=True))


def _generate_unwrapped_keys(keys: list[str]) -> Iterator[list[str]]:
    """Yield `keys` without wrapper components, and then without each common prefix in turn."""
    keys = [_WRAPPER_COMPONENT.sub("", key) for key in keys]
    yield keys
    while len({key.partition(".")[0] for key in keys}) == 1 and "." in min(keys):
        keys = [key.partition(".")[2] for key in keys]
        yield keys
    if keys:
        # With this variant, an error names the few extra keys, such as the weights of a loss.
        [(prefix, _)] = Counter(key.partition(".")[0] for key in keys).most_common(1)
        yield [key.removeprefix(f"{prefix}.") for key in keys]
