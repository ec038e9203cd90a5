"""python -m cfstat"""

from cfstat.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
