"""Records a corpus, replays it, and compares two replays.

python -m tests.corpus record build/corpus pytest tests/tile tests/kernels
python -m tests.corpus record build/corpus examples/13_tile_gemm.py
python -m tests.corpus seeds build/corpus 1000
python -m tests.corpus replay build/corpus before.json --arch sm_80 sm_90a sm_100a --jobs 2
python -m tests.corpus compare before.json after.json
"""

import argparse
import json
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from tests.corpus import recording, replaying


def _replay(options):
    files = sorted(options.folder.glob(f"{options.match}*.mlir"))
    jobs = [(file, name) for file in files for name in options.arch or [file.suffixes[-2][1:]]]
    with ProcessPoolExecutor(options.jobs) as pool:
        figures = pool.map(partial(replaying.measure, options.stop_at), jobs)
        names = (f"{file.name} for {name}" for file, name in jobs)
        options.output.write_text(json.dumps(dict(zip(names, figures, strict=True)), indent=0))


def _compare(options):
    return replaying.compare(*(json.loads(each.read_text()) for each in options.replays))


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(required=True)

    def add(name, run, summary):
        command = commands.add_parser(name, help=summary)
        command.set_defaults(run=run)
        return command

    record = add(
        "record", lambda x: recording.record_command(x.folder, x.command), "run a script or module"
    )
    seeds = add(
        "seeds", lambda x: recording.record_seeds(x.folder, range(x.count)), "trace random programs"
    )
    replay = add("replay", _replay, "compile each module, and write its figures")
    for command in (record, seeds, replay):
        command.add_argument("folder", type=Path)
    record.add_argument("command", nargs=argparse.REMAINDER)
    seeds.add_argument("count", type=int)
    replay.add_argument("output", type=Path)
    replay.add_argument("--arch", nargs="*", help="by default, the one that each was traced for")
    replay.add_argument("--match", default="", help="a glob for the start of the files' names")
    replay.add_argument("--stop-at", choices=("cute", "ptx", "cubin"), default="cubin")
    replay.add_argument("--jobs", type=int, default=1)
    compare = add("compare", _compare, "fail if any figure has grown")
    compare.add_argument("replays", nargs=2, type=Path)
    options = parser.parse_args()
    return options.run(options)


if __name__ == "__main__":
    sys.exit(main())
