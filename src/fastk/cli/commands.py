"""The `fastk` command, which is also `python -m fastk`: its arguments, and how it ends."""

import atexit
import gc
import importlib.util
import io
import os
import signal
import sys
from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Sequence
from pathlib import Path

from fastk.system.loading import imported

_MODEL = "a Hugging Face folder, a safetensors file or a GGUF file"
_TARGETS = (
    "bfloat16, float16, float32, or a scheme: int8, int4, fp8, fp8_block, mxfp4, mxfp8 or nvfp4 for a folder; "
    "llama-quantize's presets, such as q4_k_m or q8_0, for GGUF; any for a single safetensors file"
)


def _parser() -> ArgumentParser:
    parser = ArgumentParser("fastk", description="Convert and examine checkpoints, or fit fastk to this machine.")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, module: str, help: str) -> ArgumentParser:
        """Add a command. It runs the function `name` in `module`, which is imported only then."""
        subparser = commands.add_parser(name, help=help, description=help.capitalize() + ".")
        subparser.set_defaults(module=f"fastk.cli.{module}", plot=None)
        return subparser

    def add_plot(subparser: ArgumentParser, what: str, file: str) -> None:
        help = f"also draw {what}, by default in {file} (needs matplotlib)"
        subparser.add_argument("--plot", type=Path, nargs="?", const=Path(file), metavar="FILE", help=help)

    convert = command("convert", "checkpoints", "write a model in another precision")
    add = convert.add_argument
    add("model", type=Path, help=_MODEL)
    add("out", type=Path, help="the new folder or file, in the same container")
    add("--to", required=True, type=str.lower, metavar="TARGET", help=_TARGETS)
    add("--method", type=str.lower, choices=("minmax", "mse"), help="mse searches for each block's best scale")
    add(
        "--skip",
        action="extend",
        nargs="+",
        default=[],
        metavar="PATTERN",
        help="leave tensors whose names contain this, with * for anything, or match re:REGEX",
    )
    add("--block", type=int, choices=(32, 64, 128), help="the largest block of int4 or fp8_block (default: 128)")
    add("--zero-points", action="store_true", help="give each block of int4 a zero point, for less error")
    add("--imatrix", type=Path, metavar="FILE", help="llama-imatrix's GGUF file, to spare the weights that matter most")
    add(
        "--type",
        action="append",
        type=_pattern_and_type,
        default=[],
        dest="types",
        metavar="PATTERN=TYPE",
        help="give some tensors of a GGUF file another type, as in ffn_down=q6_k; the first match counts",
    )
    add("--pure", action="store_true", help="give every matrix of a GGUF file the preset's main type")
    add("--force", action="store_true", help="replace an existing model at the destination")
    add("--unchecked", action="store_true", help="write it even if transformers may load it wrongly")
    add("--all", action="store_true", help="list every changed tensor, not only the worst")

    command("inspect", "checkpoints", "list the types, shapes and bits of a model's tensors").add_argument(
        "model", type=Path, help=_MODEL
    )
    compare = command("compare", "checkpoints", "measure the error of each tensor against another model")
    compare.add_argument("model", type=Path, help=f"the reference: {_MODEL}")
    compare.add_argument("other", type=Path, help="the model to measure, in any container")
    add_plot(compare, "the errors", "errors.png")

    command("info", "machine", "show the processor, vector width, threading layer and profile in use")
    tune = command("tune", "machine", "measure where threads and non-temporal stores pay, and save that")
    tune.add_argument("--threads", type=int, help="the thread count to tune for (default: the one in use)")
    add_plot(tune, "the crossovers", "crossover.png")
    return parser


def _pattern_and_type(text: str) -> tuple[str, str]:
    pattern, _, type_name = text.rpartition("=")
    if not pattern:
        raise ArgumentTypeError(f"{text!r} is not PATTERN=TYPE, as in ffn_down=q6_k")
    return pattern, type_name


def _spare_the_collector() -> None:
    """Importing Numba makes many objects that never die. Searching them for cycles takes a quarter of a short run."""
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)  # The interpreter would search them all again as it exits.


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command. Without `arguments` it takes those of the process, and treats the process as its own."""
    if arguments is None:
        _spare_the_collector()
    parser = _parser()
    options = parser.parse_args(arguments)
    if options.plot and not importlib.util.find_spec("matplotlib"):
        parser.error("--plot needs matplotlib; install fastk with its extra, fastk-kernels[demo]")
    for stream in sys.stdout, sys.stderr:
        if isinstance(stream, io.TextIOWrapper):  # A name that the terminal's encoding lacks is no reason to fail.
            stream.reconfigure(errors="backslashreplace")
    # A polite kill or a closed terminal unwinds as Ctrl-C does, and so removes what was half written. Under nohup the
    # latter is ignored, and stays so.
    endings = [number for number in signal.Signals if number.name in ("SIGTERM", "SIGHUP")]
    endings = [number for number in endings if signal.getsignal(number) == signal.SIG_DFL]
    for number in endings:
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    try:
        getattr(imported(options.module), options.command)(options)
        sys.stdout.flush()
    except BrokenPipeError:  # The reader has seen enough, as `head` does.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        parser.exit(141)  # As after SIGPIPE.
    except (ImportError, OSError, ValueError) as error:
        parser.exit(1, f"fastk: {_message(error)}\n")
    except KeyboardInterrupt:
        parser.exit(128 + signal.SIGINT, "fastk: interrupted\n")
    finally:
        for number in endings:
            signal.signal(number, signal.SIG_DFL)


def _message(error: Exception) -> str:
    text = str(error)
    if isinstance(error, OSError) and error.strerror:
        text = f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return text if text.isprintable() else repr(text)[1:-1]
