"""The secret that encrypts the ledger. It is stored outside every run directory."""

import base64
import hashlib
import os
import secrets
from pathlib import Path

from cryptography.fernet import Fernet
from filelock import FileLock

from unlearn.errors import InputError

KEY_VARIABLE = "UNLEARN_LEDGER_KEY"
MIN_KEY_LENGTH = 32


def get_key_path() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "unlearn" / "ledger.key"


def describe_key_source() -> str:
    return f"${KEY_VARIABLE}" if KEY_VARIABLE in os.environ else str(get_key_path())


def load_cipher() -> Fernet:
    """From $UNLEARN_LEDGER_KEY, or else from the user's key file, which is created on first use."""
    secret = (os.environ[KEY_VARIABLE] if KEY_VARIABLE in os.environ else _read_key_file(get_key_path())).strip()
    if len(secret) < MIN_KEY_LENGTH:
        raise InputError(
            f"The ledger key in {describe_key_source()} has {len(secret)} characters; it needs at least "
            f"{MIN_KEY_LENGTH} random ones, such as the output of `openssl rand -hex 32`."
        )
    return Fernet(base64.urlsafe_b64encode(hashlib.sha256(secret.encode()).digest()))


def _read_key_file(path: Path) -> str:
    try:
        if not (path.exists() and path.stat().st_size):
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with FileLock(path.with_suffix(".lock")):  # Concurrent runs must agree on one key.
                path.touch(0o600)
                if not path.stat().st_size:
                    path.write_text(secrets.token_hex(32) + "\n")
        return path.read_text(errors="replace")
    except OSError as error:
        raise InputError(f"Cannot use the ledger key {path}: {error.strerror}. Set ${KEY_VARIABLE} instead.") from None
