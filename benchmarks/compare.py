"""Time and score harvestry, and optionally Haystack, on a folder of labelled sets, as whole processes."""

import argparse
import hashlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import mean, median

from scoring import score


def timed(command, environment, **options):
    start = time.perf_counter()
    subprocess.run(command, env=environment, check=True, stdout=subprocess.DEVNULL, **options)
    return time.perf_counter() - start


def labelled(folder, most):
    file = folder / "questions.jsonl"
    questions = [json.loads(line) for line in file.read_bytes().splitlines()] if file.exists() else []
    questions.sort(key=lambda question: hashlib.sha1(question["id"].encode()).hexdigest())
    return [question for question in questions if question["evidence"]][:most]


def trial(system, folder, questions):
    with tempfile.TemporaryDirectory() as home:
        environment = os.environ | {"HARVESTRY_HOME": home}
        result = {"add_s": round(timed([*system, "add", folder / "corpus"], environment), 1)}
        if not questions:
            return result
        search, waits, scores = [*system, "search", "-", "--json", "-k", "30"], [], []
        lines = [" ".join(question["question"].split()).encode() + b"\n" for question in questions]
        with subprocess.Popen(search, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
            for question, line in zip(questions, lines, strict=True):
                start = time.perf_counter()
                process.stdin.write(line)
                process.stdin.flush()
                reply = process.stdout.readline()
                waits.append(time.perf_counter() - start)
                scores.append(score(question, json.loads(reply)["hits"]))
        return result | {
            "score": round(mean(scores), 3),
            "search_ms": round(1000 * median(waits)),
            "one_shot_s": round(median(timed(search, environment, input=line) for line in lines[:3]), 2),
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", type=Path, help="a folder of sets, each a folder or a .tar.xz")
    parser.add_argument("names", nargs="*", help="only these sets")
    parser.add_argument("--haystack", metavar="PYTHON", help="a Python that has Haystack installed")
    parser.add_argument("--questions", type=int, default=200)
    arguments = parser.parse_args()
    systems = {"harvestry": [sys.executable, "-m", "harvestry"]}
    if arguments.haystack:
        systems["haystack"] = [arguments.haystack, Path(__file__).with_name("haystack_peer.py")]
    for path in sorted(arguments.sets.iterdir()):
        name = path.name.partition(".")[0]
        if (path.is_dir() or path.name.endswith(".tar.xz")) and name in (arguments.names or [name]):
            with tempfile.TemporaryDirectory() as scratch:
                if path.is_file():
                    shutil.unpack_archive(path, scratch, filter="data")
                folder = path if path.is_dir() else Path(scratch)
                for label, system in systems.items():
                    result = trial(system, folder, labelled(folder, arguments.questions))
                    print(json.dumps({"set": name, "system": label} | result), flush=True)


if __name__ == "__main__":
    main()
