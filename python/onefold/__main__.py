"""The `onefold` command."""

import os
import signal
import sys

import onefold


def main() -> int:
    if sys.argv[1:] == ["--version"]:
        print(f"onefold {onefold.__version__}")
        return 0
    try:
        from onefold.host import Host

        Host().run(sys.argv[1:])
        sys.stdout.flush()
    except onefold.OnefoldError as error:
        print(f"error: {error}", file=sys.stderr)
        return error.exit_status
    except KeyboardInterrupt as stop:
        return 128 + getattr(stop, "signal", signal.SIGINT)
    except BrokenPipeError:
        # As in `onefold inspect | head`. Python would fail again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except OSError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
