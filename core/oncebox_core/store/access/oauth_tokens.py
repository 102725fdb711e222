"""The OAuth2 tokens that processes share, sealed with a key that only they can make."""

from oncebox._postgres.transactions import Transaction


def lock(tx: Transaction, name: str, seconds: float) -> str | None:
    """Waits for any other process that is refreshing them, and returns them as it left them."""
    tx.allow(seconds)
    tx.values(
        "SELECT set_config('idle_in_transaction_session_timeout', :limit, true)",
        limit=f"{seconds:.0f}s",
    )
    sealed: str | None = tx.value("SELECT oncebox.keep_oauth_tokens(:name, NULL)", name=name)
    return sealed


def store(tx: Transaction, name: str, sealed: str) -> None:
    tx.values("SELECT oncebox.keep_oauth_tokens(:name, :sealed)", name=name, sealed=sealed)
