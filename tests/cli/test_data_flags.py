import subprocess
import sys

import click
import pytest

from calib.data.options import DataOptions
from calib_cli.data_flags import data_flags


@click.command()
@data_flags
def command(data_options):
    return data_options


def parse(line):
    return command.main(line.split(), standalone_mode=False)


def test_flags_become_options():
    assert parse("") == DataOptions()
    assert parse("--size 48x320 --std 0.5 --bgr --input a=b=c --state hn=h --text-column q --text-column r") == (
        DataOptions(
            size=(48, 320), std=(0.5,), bgr=True, inputs=(("a", "b=c"),), state=(("hn", "h"),), text_columns=("q", "r")
        )
    )


@pytest.mark.parametrize("line", ["--size 0", "--size big", "--mean 1,2", "--std nan", "--input a", "--limit -1"])
def test_a_malformed_value_names_its_flag(line):
    with pytest.raises(click.BadParameter) as caught:
        parse(line)
    assert line.split()[0] in caught.value.format_message()


def test_the_flags_load_no_numerical_library():
    modules = "calib_cli.data_flags, calib_cli.config_flag, calib_cli.model_view"
    script = f"import sys, {modules}; assert not {{'numpy', 'onnx', 'onnxruntime'}} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
