"""The `weigh` command."""

import signal
import sys

from . import _calibration, _native


def main() -> None:
    # Python's handler would only set a flag, which nothing reads until the command has ended.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    if [word for word in sys.argv[1:] if word not in ("-q", "--quiet")][:1] == ["calibrate"]:
        arguments = sys.argv[1:]
        arguments.remove("calibrate")
        sys.exit(_calibration.main(arguments))
    sys.exit(_native.main(sys.argv))


if __name__ == "__main__":
    main()
