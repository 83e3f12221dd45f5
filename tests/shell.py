"""Starts the command as a user does, and watches processes."""

import os
import signal
import subprocess
import sys
import time

import psutil


class Shell:
    """Runs the command in a folder of its own, and checks that it leaves nothing behind."""

    def __init__(self, root):
        self.folder, self.temporary = root / "my modèles", root / "tmp"
        self.folder.mkdir()
        self.temporary.mkdir()

    def start(self, *arguments, env=(), **settings):
        env = {**os.environ, "TMPDIR": str(self.temporary), "CUDA_VISIBLE_DEVICES": "", **dict(env)}
        env.pop("ORT_DISABLE_TELEMETRY", None)
        settings = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **settings}
        command = [sys.executable, "-m", "bisect_trt", *map(str, arguments)]
        return subprocess.Popen(command, cwd=self.folder, env=env, start_new_session=True, **settings)

    def finish(self, process):
        stdout, stderr = ((data or b"").decode() for data in process.communicate(timeout=300))
        assert "Traceback" not in stderr, stderr
        wait_until(lambda: not self.processes())
        assert list(self.temporary.iterdir()) == []
        return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)

    def run(self, *arguments, **settings):
        return self.finish(self.start(*arguments, **settings))

    def interrupt(self, *arguments, by=signal.SIGINT, send=os.kill, when=None):
        """`when` is asked about the process. By default the signal comes once a backend has stalled."""
        when = when or (lambda _: (self.folder / "stalled").exists())
        process = self.start(*arguments, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
        wait_until(lambda: process.poll() is not None or when(psutil.Process(process.pid)))
        send(process.pid, by)
        return self.finish(process)

    def processes(self):
        return [each for each in psutil.process_iter(["cwd"]) if each.info["cwd"] == str(self.folder)]


def wait_until(condition):
    deadline = time.monotonic() + 120
    while time.monotonic() < deadline:
        if condition():
            return
        time.sleep(0.005)
    raise AssertionError("It never happened.")


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
