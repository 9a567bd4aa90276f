"""A command that we start, held back until every probe is live."""

import contextlib
import errno
import os
import shutil
import signal
from collections.abc import Mapping, Sequence
from typing import NoReturn

from ebpfprof.capture.context import Context
from ebpfprof.capture.kernel.clock import use_callers_clock
from ebpfprof.capture.process import procfs
from ebpfprof.capture.process.loader import predict_binaries
from ebpfprof.capture.process.wrappers import Launch
from ebpfprof.capture.session.targets import Targets, has_exited
from ebpfprof.common import privileges
from ebpfprof.common.errors import UserError
from ebpfprof.common.stderr import say
from ebpfprof.common.text import printable

OUR_FAILURE, NOT_EXECUTABLE, NOT_FOUND = 125, 126, 127


class CannotStart(UserError):
    def __init__(self, name: str, status: int, reason: str) -> None:
        super().__init__(
            f"Cannot run {printable(name)}: {reason}.",
            "Check the name and its permissions, or give its path: sudo has a PATH of its own.",
        )
        self.status = status


class Command(Targets):
    command = "run"
    can_wait = True

    def __init__(
        self,
        arguments: Sequence[str],
        environment: Mapping[bytes, bytes],
        *,
        stdout_to_stderr: bool = False,
    ) -> None:
        """Forks. Call it before anything is opened or changed that the command must not get."""
        self._arguments, self._environment = list(arguments), environment
        self._stdout_to_stderr = stdout_to_stderr
        self._program = _find(arguments[0])
        procfs.require_64_bit(self._program, printable(arguments[0]))
        held, self._release = os.pipe()
        self._failure, failure = os.pipe()
        self.pid = self._fork()
        if not self.pid:
            os.close(self._release)
            self._start(held, failure, dict(environment))
        os.close(held)
        os.close(failure)
        self._released = False
        self.exit_fds = [os.pidfd_open(self.pid)]
        self.name = os.path.basename(arguments[0])
        self.description = f"{self.name} {self.pid}"

    def follow(self, context: Context) -> None:
        variables = {os.fsdecode(key): os.fsdecode(text) for key, text in self._environment.items()}
        launch = Launch([self._program, *self._arguments[1:]], variables)
        expected = predict_binaries(launch, context.binaries, context.worker)
        context.processes.follow_from_exec(self.pid, expected, launch.settings)

    def begin(self) -> None:
        self._released = True
        with contextlib.suppress(BrokenPipeError):
            os.write(self._release, b"ok")
        if failure := os.read(self._failure, 16):
            if int(failure) == errno.ENOENT:
                raise CannotStart(self._arguments[0], NOT_FOUND, "its interpreter was not found")
            raise CannotStart(self._arguments[0], NOT_EXECUTABLE, os.strerror(int(failure)))

    def interrupt(self, signal_number: int) -> None:
        """Passes the signal on, unless the terminal has sent it to both of us."""
        if signal_number not in (signal.SIGINT, signal.SIGQUIT) or not _in_foreground():
            with contextlib.suppress(ProcessLookupError):
                signal.pidfd_send_signal(self.exit_fds[0], signal_number)

    def wait(self) -> int:
        """The command's exit status, as a shell gives it. One that was never released gives up."""
        if not self._released:
            self.interrupt(signal.SIGKILL)
        elif os.isatty(2) and not has_exited(self.exit_fds[0]):
            say(f"{self.description} runs on; waiting for it.")
        return shell_status(os.waitpid(self.pid, 0)[1])

    def _fork(self) -> int:
        return os.fork()

    def _start(self, held: int, failure: int, environment: dict[bytes, bytes]) -> NoReturn:
        try:
            # Python ignores these, and an exec would keep that.
            for number in (signal.SIGPIPE, signal.SIGXFSZ):
                signal.signal(number, signal.SIG_DFL)
            use_callers_clock()
            if self._stdout_to_stderr:
                os.dup2(2, 1)
            if account := privileges.sudo_caller():
                os.setgroups(account.groups)
                os.setgid(account.gid)
                os.setuid(account.uid)
                name, home = os.fsencode(account.name), os.fsencode(account.home)
                environment |= {b"USER": name, b"LOGNAME": name, b"HOME": home}
            if os.read(held, 2):
                _execute(self._program, self._arguments, environment)
        except OSError as error:
            os.write(failure, b"%d" % (error.errno or 0))
        finally:
            os._exit(OUR_FAILURE)


def shell_status(wait_status: int) -> int:
    status = os.waitstatus_to_exitcode(wait_status)
    return 128 - status if status < 0 else status


def _execute(program: str, arguments: list[str], environment: dict[bytes, bytes]) -> None:
    """As execvp does, takes a file that the kernel does not know for a shell script."""
    try:
        os.execve(program, arguments, environment)
    except OSError as error:
        if error.errno != errno.ENOEXEC:
            raise
        os.execve("/bin/sh", ["/bin/sh", program, *arguments[1:]], environment)


def _find(name: str) -> str:
    program = shutil.which(name) or shutil.which(name, os.F_OK)
    if program and os.access(program, os.X_OK):
        return program
    if program or (os.sep in name and os.path.exists(name)):
        raise CannotStart(name, NOT_EXECUTABLE, "it is not executable")
    raise CannotStart(name, NOT_FOUND, "not found")


def _in_foreground() -> bool:
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
