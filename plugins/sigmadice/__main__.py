"""`python -m sigmadice`."""

from sigmadice.cli import main

if __name__ == "__main__":
    main()
