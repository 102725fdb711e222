"""The `oncebox` command's entry point."""

import gc

from oncebox_service import cli


def main() -> None:
    # Importing makes many objects and no garbage, and collecting meanwhile slows every command.
    gc.set_threshold(50_000, 20, 20)
    cli.main()


if __name__ == "__main__":
    main()
