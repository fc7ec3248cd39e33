"""For launchers: `torchrun -m sigmadepth.cli train ...`."""

from sigmadepth.cli.main import main

if __name__ == "__main__":
    main()
