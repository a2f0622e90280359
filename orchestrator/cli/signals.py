"""The signals that ask a command to stop."""

from __future__ import annotations

import signal

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Signals:
    """Counts them, and raises nothing: an exception within Ray's start would leave its processes behind."""

    def __init__(self) -> None:
        self.count = 0
        self._caught = [
            each for each in _SIGNALS if each != signal.SIGHUP or signal.getsignal(each) != signal.SIG_IGN
        ]
        self.catch()

    def catch(self) -> None:
        for number in self._caught:
            signal.signal(number, self._note)

    def _note(self, *_: object) -> None:
        self.count += 1
