"""Time each command, and its peak memory, on an invented company of a given size and of ten times that."""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from datetime import date, timedelta
from pathlib import Path
from statistics import median

import psutil

from harvestry import Harvestry

WORDS = "the a we of to for and is was by order invoice ship crew depot audit budget release server contract lease quarter review supplier deadline moved agreed delayed signed".split()  # noqa: E501, SIM905


def sentences(chance, number):
    return " ".join(
        " ".join(chance.choices(WORDS, k=11)).capitalize() + f" {chance.randrange(9999)}." for _ in range(number)
    )


def invent(folder, size):
    """`size` files, `size` mails in threads of five, and ten times `size` chat messages."""
    chance = random.Random(0)
    for name in ("files", "slack/general"):
        (folder / name).mkdir(parents=True)
    (folder / "slack/users.json").write_text(json.dumps([{"id": f"U{n}", "name": f"user{n}"} for n in range(9)]))
    (folder / "slack/channels.json").write_text('[{"id": "C1", "name": "general"}]')
    with (folder / "all.mbox").open("w") as box:
        for n in range(size):
            (folder / f"files/{n}.md").write_text(f"# Note {n}\n\n{sentences(chance, 8)}")
            box.write(
                f"From - Mon Jan  1 00:00:00 2024\nFrom: p{n % 9}@firm.test\n"
                f"To: all@firm.test\nSubject: Topic {n // 5}\n"
            )
            box.write(f"Message-ID: <{n}@firm.test>\nReferences: <{n - n % 5}@firm.test>\n\n{sentences(chance, 5)}\n\n")
            day = [
                {"ts": f"{n * 86400 + m * 60}.000100", "user": f"U{m % 9}", "text": sentences(chance, 1)}
                for m in range(10)
            ]
            (folder / f"slack/general/{date(1970, 1, 1) + timedelta(n)}.json").write_text(json.dumps(day))


def command(*arguments):
    """Seconds, and the peak of resident memory with the parser's process."""
    start, peak = time.perf_counter(), 0
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with psutil.Popen([sys.executable, "-m", "harvestry", *map(str, arguments)], **quiet) as process:
        while process.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, sum(p.memory_info().rss for p in [process, *process.children()]))
            time.sleep(0.05)
    if process.returncode:
        raise SystemExit(f"harvestry {arguments[0]} failed")
    return f"{time.perf_counter() - start:.1f} s, {peak >> 20} MB"


def searches(**options):
    chance, waits = random.Random(1), []
    with Harvestry() as home:
        for _ in range(21):
            start = time.perf_counter()
            home.search(" ".join(chance.sample(WORDS, 6)), **options)
            waits.append(time.perf_counter() - start)
    return f"{1000 * median(waits):.0f} ms"


def column(size):
    with tempfile.TemporaryDirectory() as scratch:
        data, small = Path(scratch, "data"), Path(scratch, "small.txt")
        os.environ["HARVESTRY_HOME"] = f"{scratch}/home"
        invent(data, size)
        small.write_text("One more source.")
        time.sleep(2)  # Until then, a file's stamp is not trusted.
        cells = {"`add`": command("add", data), "`sync`, unchanged": command("sync")}
        (data / "files/0.md").write_text("An edit.")
        cells["`sync`, one edit"] = command("sync")
        cells["`search`, one shot"] = command("search", "delayed supplier contract")
        cells["Python `search`"] = searches()
        cells["Python `search`, no reranking"] = searches(rerank=False)
        cells |= {f"`{name}`": command(name) for name in ("status", "audit", "reindex")}
        command("add", small)
        cells["`remove` of a one-file source"] = command("remove", small.name)
        with Harvestry() as home:
            return {"": f"{home.status().chunks:,} chunks", "---": "---"} | cells


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("size", type=int, nargs="?", default=300)
    size = parser.parse_args().size
    first, second = column(size), column(10 * size)
    print(*(f"| {name} | {first[name]} | {second[name]} |" for name in first), sep="\n")
