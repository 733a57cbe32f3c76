"""llama.cpp, or its fork ik_llama.cpp, as a contender of granite.py: runs the programs of a native build."""

import json
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

from workers import Failed, how_it_ended


class LlamaCpp:
    """`bench` is llama-bench. It shows no output, so llama-simple, from the same folder, gives the text to check."""

    def __init__(self, bench: Path, gguf: Path, threads: int, *, ik: bool) -> None:
        self._bench, self._gguf, self._threads, self._ik = bench.absolute(), gguf.absolute(), threads, ik

    def complete(self, prompt: str, prompt_tokens: int, new_tokens: int) -> str:
        """The greedy continuation, among the program's logs."""
        if self._ik:  # its -n counts the prompt
            length = prompt_tokens + new_tokens + 1
            arguments = ["-rtr", "-t", self._threads, "-c", 512, "-n", length, "-p", prompt]
        else:
            arguments = ["-n", new_tokens, prompt]
        done = self._run(self._bench.with_name("llama-simple"), *arguments)
        return done.stdout + done.stderr

    def prefill(self, tokens: int) -> float:
        return self._speed("-p", tokens, "-n", 0)

    def decode(self, tokens: int) -> float:
        return self._speed("-p", 0, "-n", tokens)

    def _speed(self, *work: object) -> float:
        repack = ("-rtr", 1) if self._ik else ()  # llama.cpp repacks unasked
        done = self._run(self._bench, *work, *repack, "-t", self._threads, "-r", 1, "-o", "json")
        (test,) = json.loads(done.stdout)
        return test["avg_ts"]

    def _run(self, program: Path, *arguments: object) -> subprocess.CompletedProcess[str]:
        command = [str(word) for word in (program, "-m", self._gguf, *arguments)]
        try:
            with TemporaryDirectory() as folder:  # for its log files
                done = subprocess.run(command, capture_output=True, text=True, errors="replace", cwd=folder)
        except OSError as error:
            raise Failed(f"cannot run: {error}") from None
        if done.returncode:
            last_line = done.stderr.strip().rpartition("\n")[2]
            raise Failed(f"cannot run: {program.name}, {how_it_ended(done.returncode)}: {last_line}".removesuffix(": "))
        return done
