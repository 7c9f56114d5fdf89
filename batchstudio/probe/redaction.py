"""Takes passwords and keys out of commands and settings, since clips are sent to other people."""

import functools
import os
import re
from collections.abc import Sequence

HIDDEN = "<hidden>"

# Brax's `policy_obs_key` is no secret, and neither are `keyframe`, `max_tokens` and `tokenizer`.
_SECRET_NAME = re.compile(
    r"(token|secrets?|passw(or)?d|passphrase|credentials?|authorization|webhook)(?![a-z])"
    r"|(?<![a-z])(auth|pwd|cookie)(?![a-z])|(?<![a-z])pass$"
    r"|((?<![a-z])(?<!obs.)|api|access|secret)key$"
)
# A name with its value, as in `TOKEN=x`, `--token x` or `"token": "x"`. The value is not consumed,
# since it may have further names inside it.
_NAMED_VALUE = re.compile(
    r"""(?<![\w.-])(?:(?P<name>[\w.-]+)["']?\s*[=:]\s*|(?P<flag>-[\w.-]+|login)\s+)"""
    r"""(?=(?P<value>"[^"]*"|'[^']*'|(?:Bearer\s+|Basic\s+)?[^\s&"']+))"""
)
# The user and the password of a URL, and the keys that some services mark with a prefix.
_SECRET_VALUE = re.compile(
    r"(?<=://)[^/\s]+(?=@)|\b(?:hf_|ghp_|github_pat_|glpat-|sk-|wandb_v1_|xox.-)[\w-]{20,}"
)
_MIN_VARIABLE_LENGTH = 8


@functools.lru_cache(maxsize=4096)
def is_secret(name: str) -> bool:
    """Returns whether the name of an option, a variable or a setting is that of a secret."""
    return bool(_SECRET_NAME.search(re.sub("(?<=[a-z])(?=[A-Z])", "_", name).lower()))


def of_text(text: str) -> str:
    """Returns text, such as a URL or a shell's script, without the secrets inside it."""
    kept, end = "", 0
    for found in _NAMED_VALUE.finditer(text):
        name = found["name"] or found["flag"]
        if found.end() > end and (is_secret(name) or found["flag"] == "login"):
            kept, end = kept + text[end : found.end()] + HIDDEN, found.end("value")
    return _SECRET_VALUE.sub(HIDDEN, kept + text[end:])


def of_command(words: Sequence[str]) -> list[str]:
    """Returns the words of a command without their secrets."""
    # A shell may have put a variable's value after any option. A path, as in `PWD`, is no secret.
    values = [v for name, v in os.environ.items() if is_secret(name) and not os.path.isabs(v)]
    kept = []
    for before, word in zip(["", *words], words, strict=False):
        name, equals, _ = word.partition("=")
        if re.fullmatch(r"-[\w.-]+", before) and is_secret(before) and not word.startswith("--"):
            text = HIDDEN
        elif equals and re.fullmatch(r"[\w.+-]+", name) and is_secret(name):
            text = f"{name}={HIDDEN}"
        else:
            text = of_text(word)
        for value in values:
            if len(value) >= _MIN_VARIABLE_LENGTH:
                text = text.replace(value, HIDDEN)
        kept.append(text)
    return kept
