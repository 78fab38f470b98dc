"""Finds keys and passwords among a user's options, and keeps them out of everything that a run writes.

A run's files hold a reference, `<secret ID>`, in place of each secret. The value is kept in the user's own
state folder, and is put back only when an environment or extension is made. A "place" is the dotted path of a
value, such as env_kwargs.api_key. docs/runs.md states the rule for users.
"""

import json
import os
import re
import secrets
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from ppg_mpi.errors import InputError

# The text written in place of a key or password that is not needed again, or could not be stored.
HIDDEN = "<secret>"
REFERENCE = re.compile(r"<secret(?: ([0-9a-f]{16}))?>")
# Only secrets with at least this many characters are searched for in text: shorter ones occur by chance.
SHORTEST_TO_SEARCH_FOR = 6

# Option names that mark a value as a password or secret. They match the end of a name in snake_case.
PASSWORD_NAME = re.compile(r"(password|passwd|passphrase|passcode|(^|_)pwd?)$")
SECRET_NAME = re.compile(
    r"((^|_)(pass|auth|creds|jwt|bearer)|secrets?|credentials?|authorization|cookie|token"
    r"|(api|access|secret|private|license|licence|auth|client|account|app|service|subscription)_?keys?)$"
)
# An option named "key" or "license" may be harmless, so its value counts as a secret only if it is not a
# plain word.
DOUBTFUL_NAME = re.compile(r"(^|_)(key|license|licence)$")
ORDINARY_NAME = re.compile(
    r"(^|_)(obs|observation|image|camera|state|goal|reward|action|info|mask|sort|eos|bos|pad|unk|sep|stop)"
    r"_(key|token)$|(^|_)(low|high|band|first|second|forward|render)_pass$"
)
# Secrets that are recognised by their form: a password in a URL, a bearer token, and well-known services'
# keys.
SECRET_TEXT = re.compile(
    r"(://[^/:@\s]{0,200}:|\bBearer )(?!<secret)((?<=:)[^/\s]+(?=@)|(?<= )[\w.~+/=-]{8,})"
    r"|\b((?:sk-|hf_|gh[opsu]_|github_pat_|glpat-|xox[abp]-|AKIA|AIza)(?=[\w-]*[A-Z\d])[\w-]{16,})"
)
# Matches name=value, as in a URL's query, a connection string, a command line or the name of a partial.
ASSIGNMENT = re.compile(r"""(?<![\w-])([\w-]+)=(?!<secret)(?='([^']*)'|"([^"]*)"|([^\s&;,)]+))""")

# A function that takes a secret's option name and value, and returns what to write instead of the secret.
Replacement = Callable[[str, Any], Any]


def state_folder() -> Path | None:
    """Return the folder for files that belong to the user and not to a run, or None without a home folder."""
    for home in (os.environ.get("XDG_STATE_HOME", ""), os.path.expanduser("~/.local/state")):
        if os.path.isabs(home):
            return Path(home, "ppg_mpi")
    return None


def hidden(value: Any, place: str = "") -> Any:
    """Return `value` with HIDDEN in place of each secret and each reference to one.

    `place` is the value's dotted name, such as env_kwargs.a.
    """
    replaced = _with_secrets_replaced(value, place, lambda place, secret: HIDDEN)
    return with_texts_replaced(replaced, lambda text: REFERENCE.sub(HIDDEN, text))


def for_a_file(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings with a reference in place of each secret in their dicts.

    The secrets themselves are written to the user's state folder.
    """
    return {
        name: _with_secrets_replaced(value, name, _keep) if isinstance(value, dict) else value
        for name, value in settings.items()
    }


def revealed(value: Any, place: str = "env_kwargs") -> Any:
    """Return `value` with each reference replaced by its secret, for an environment or extension."""
    if isinstance(value, dict):
        return {key: revealed(item, f"{place}.{key}") for key, item in value.items()}
    if isinstance(value, list):
        return [revealed(item, f"{place}.{index}") for index, item in enumerate(value)]
    if not isinstance(value, str):
        return value
    # A value that is just one reference to a stored secret gets the secret's own type, which may be a number.
    if whole := REFERENCE.fullmatch(value):
        return _look_up(place, whole[1])
    return REFERENCE.sub(lambda reference: _look_up(place, reference[1]), value)


def secrets_in(options: Mapping[str, Any] | None, name: str = "env_kwargs") -> dict[str, str]:
    """Return the secrets in these options that are long enough to search for in other text.

    Each secret's key in the result is a marker that can replace it.
    """
    found: dict[str, str] = {}

    def note(place: str, secret: Any) -> str:
        if isinstance(secret, str) and len(secret) >= SHORTEST_TO_SEARCH_FOR:
            earlier = sum(marker.startswith(f"<secret of {place}, ") for marker in found)
            found[f"<secret of {place}, {earlier + 1}>"] = secret
        return HIDDEN

    _with_secrets_replaced(options, name, note)
    return found


def without_secrets_of(options: Mapping[str, Any] | None, message: str) -> str:
    """Hide the secrets of `options` in a message. An environment's error may quote its options."""
    for secret in secrets_in(options).values():
        message = message.replace(secret, HIDDEN)
    return message


def with_texts_replaced(tree: Any, replace: Callable[[str], str]) -> Any:
    """Copy nested dicts, lists and tuples, with `replace` applied to each string among their values."""
    if type(tree) is dict:
        return {key: with_texts_replaced(item, replace) for key, item in tree.items()}
    if type(tree) in (list, tuple):
        return type(tree)(with_texts_replaced(item, replace) for item in tree)
    return replace(tree) if isinstance(tree, str) else tree


def _names_a_secret(name: str) -> bool:
    """Whether the name alone shows that its value is a secret."""
    words = _as_words(name)
    return bool(PASSWORD_NAME.search(words) or SECRET_NAME.search(words)) and not ORDINARY_NAME.search(words)


def _as_words(name: str) -> str:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name)
    return re.sub(r"[^a-z]+", "_", spaced.lower()).strip("_")


def _is_secret(name: str, value: Any) -> bool:
    words = _as_words(name)
    if type(value) is int:
        return bool(PASSWORD_NAME.search(words))
    if not isinstance(value, str) or not value or REFERENCE.search(value):
        return False
    if DOUBTFUL_NAME.search(words) and not ORDINARY_NAME.search(words):
        is_plain_word = len(value) < 8 or re.fullmatch(r"[A-Z]?[a-z_]{0,19}", value)
        return _names_a_secret(name) or not is_plain_word
    return _names_a_secret(name)


def _with_secrets_replaced(value: Any, place: str, replace: Replacement, name: str = "") -> Any:
    """Return `value` with `replace` applied to each secret in it.

    `name` is the name of an enclosing dict, such as `credentials`, that makes all its values secret.
    """
    if not name and _names_a_secret(place):
        name = place
    if isinstance(value, dict):
        return {k: _with_secrets_replaced(item, f"{place}.{k}", replace, name) for k, item in value.items()}
    if isinstance(value, list):
        return [_with_secrets_replaced(item, f"{place}.{i}", replace, name) for i, item in enumerate(value)]
    if _is_secret(name, value) or _is_secret(place, value):
        return replace(place, value)
    return _with_parts_replaced(value, place, replace) if isinstance(value, str) else value


def _with_parts_replaced(text: str, place: str, replace: Replacement) -> str:
    """Replace the secrets inside a string that is not a secret as a whole, such as a URL."""
    pieces = []
    done = 0
    for found in ASSIGNMENT.finditer(text):
        start, end = max(found.span(group) for group in (2, 3, 4))
        if start >= done and _is_secret(found[1], text[start:end]):
            pieces += [text[done:start], replace(place, text[start:end])]
            done = end
    text = "".join(pieces) + text[done:]
    return SECRET_TEXT.sub(lambda found: (found[1] or "") + replace(place, found[2] or found[3]), text)


def _keep(place: str, secret: Any) -> str:
    """Store a secret in the user's state folder, and return the reference to it.

    The reference's id is random, because a short password could be guessed from its checksum.
    """
    if (state := state_folder()) is None:
        return HIDDEN
    folder = state / "secrets"
    entry = json.dumps({place: secret})
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        file = next((file for file in sorted(folder.glob("*.json")) if file.read_text() == entry), None)
        if file is None:
            file = folder / f"{secrets.token_hex(8)}.json"
            file.touch(mode=0o600)
            file.write_text(entry)
    except OSError:  # Failing to store the secret, as in a read-only home folder, must not stop the run.
        return HIDDEN
    return f"<secret {file.stem}>"


def _look_up(place: str, identifier: str | None) -> Any:
    """Return a stored secret.

    A secret is given only to the option that it came from, so that a run folder from someone else cannot
    redirect it.
    """
    if identifier and (state := state_folder()):
        with suppress(OSError, ValueError, LookupError):
            return json.loads((state / "secrets" / f"{identifier}.json").read_text())[place]
    table, option, *_ = place.split(".")
    raise InputError(
        f"{place} is a key or password, so the run's files do not hold it. A copy is kept in the home folder "
        "of the user who started the run, but yours has none. "
        f"""Give it again, as in --{table} '{{"{option}": ...}}'."""
    )
