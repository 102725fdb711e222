"""The `oncebox` command's entry point."""

import gc


def main() -> None:
    # Importing makes many objects and no garbage, and collecting meanwhile slows every command.
    gc.disable()
    from oncebox_service import cli

    gc.freeze()
    gc.enable()
    cli.main()


if __name__ == "__main__":
    main()
