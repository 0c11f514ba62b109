import json
from dataclasses import replace
from pathlib import Path

import pytest

import calib
from calib.plan import file as plan_file
from graphs import all_initializers, kernels, mlp, noise, quantized, residual_cnn, save


@pytest.fixture
def saved(tmp_path, rng):
    result = quantized(
        tmp_path, residual_cnn(rng), noise(rng, 1, 3, 8, 8), run_options={"save_plan": tmp_path / "plan.json"}
    )

    def rebuild(edit):
        plan = json.loads((tmp_path / "plan.json").read_text())
        edit(plan)
        (tmp_path / "edited.json").write_text(json.dumps(plan))
        calib.quantize(result.source, output=result.path, plan=tmp_path / "edited.json")
        return result

    return rebuild


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"effort": "fast"},
        {"weights": "int4"},
        {"io": "quantized", "target": "qnn"},
        {"exclude": ["Add"], "per_tensor": True},
    ],
    ids=str,
)
@pytest.mark.parametrize("inline_bytes", [0, 1 << 18], ids=["beside", "inline"])
def test_a_plan_rebuilds_the_same_bytes_with_other_data_or_none(tmp_path, rng, monkeypatch, options, inline_bytes):
    monkeypatch.setattr(plan_file, "_INLINE_BYTES", inline_bytes)
    model, plan = residual_cnn(rng), tmp_path / "plan.json"
    first = quantized(tmp_path, model, noise(rng, 1, 3, 8, 8), run_options={"save_plan": plan}, **options)

    again = quantized(tmp_path, model, noise(rng, 1, 3, 8, 8), run_options={"plan": plan}, name="again.onnx")
    without_data = calib.quantize(first.source, plan=plan, save_plan=tmp_path / "copy.json")

    assert first.path.read_bytes() == again.path.read_bytes() == without_data.path.read_bytes()
    assert (tmp_path / "copy.json").read_text().replace("copy.json", "plan.json") == plan.read_text()
    assert (tmp_path / "plan.json.rounding").exists() == (not inline_bytes and options != {"effort": "fast"})


def test_the_plan_does_not_depend_on_the_threads(tmp_path, rng):
    model, feeds = residual_cnn(rng), noise(rng, 1, 3, 8, 8)
    for threads in (1, 3):
        arguments = {"machine": calib.Machine(threads), "save_plan": tmp_path / f"{threads}.json"}
        quantized(tmp_path, model, feeds, thresholds=calib.Thresholds(min_sqnr=37), run_options=arguments)

    assert (tmp_path / "1.json").read_text() == (tmp_path / "3.json").read_text()


@pytest.mark.parametrize(("form", "integer_convs"), [("float", 2), ("Weights", 2), ("dynamic", 2), ("static", 3)])
def test_an_edited_form_is_followed(saved, form, integer_convs):
    result = saved(lambda plan: plan["layers"].update(c2_node={"form": form}))

    result.assert_sound(30)
    assert kernels(result.path)["QLinearConv"] == integer_convs


def test_the_order_of_the_keys_does_not_matter(saved):
    def reverse(plan):
        plan["rounding"]["checksums"] = dict(reversed(plan["rounding"]["checksums"].items()))

    assert saved(lambda plan: None).path.read_bytes() == saved(reverse).path.read_bytes()


def test_an_edited_range_is_followed(saved):
    result = saved(lambda plan: plan["ranges"].update(r2=[0, 31.875]))

    assert any(array.size == 1 and array == 0.125 for array in all_initializers(result.model.graph).values())


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda plan: plan["layers"]["c2_node"].update(form="flaot"), "Did you mean 'float'"),
        (
            lambda plan: plan["layers"]["c2_node"].update(from_="float"),
            r"in layers\['c2_node'\], the key 'from_' is unknown",
        ),
        (lambda plan: plan["layers"]["c2_node"].update(per_tensor=[]), r"\['c2_node'\].per_tensor, expected 'bool'"),
        (lambda plan: plan["layers"]["c2_node"].pop("form"), "the key 'form' is missing"),
        (lambda plan: plan.update(exclude=[]), "'exclude' is unknown. Did you mean 'excluded'"),
        (lambda plan: plan.update(excluded="Add"), "in excluded, expected 'array'"),
        (lambda plan: plan.update(excluded=["nowhere"]), "in excluded, the model has no node 'nowhere'"),
        (lambda plan: plan.update(float32_nodes={"nowhere": ""}), "in float32_nodes, the model has no node"),
        (lambda plan: plan.update(float_type="half"), "float_type cannot be 'half'"),
        (lambda plan: plan.update(version="one"), "in version, expected 'int'"),
        (lambda plan: plan["ranges"].update(r22=[0, 1]), "in ranges, the model has no tensor 'r22'. Did you mean 'r2'"),
        (lambda plan: plan["ranges"].update(r2=[0, "high"]), r"in ranges\['r2'\]\[1\], expected 'float'"),
        (lambda plan: plan["channels"].update(r22={}), "in channels, the model has no tensor 'r22'"),
        (lambda plan: plan["channels"]["r2"].update(axis=3), "8 channels on axis 1"),
        (lambda plan: plan["rounding"].update(data="AAAA"), "in rounding, the offsets cannot be read"),
        (lambda plan: plan["layers"]["c2_node"].update(weights="int4", block_size=32), "int4 is only for"),
        (lambda plan: plan["layers"].update(c7_node={"form": "float"}), "no layer 'c7_node'"),
        (lambda plan: plan["layers"].pop("c2_node"), "says nothing of the layer 'c2_node'"),
        (lambda plan: plan["ranges"].pop("r2"), "no range for 'r2'"),
        (lambda plan: plan["ranges"].update(r2=[3, 1]), "not a range"),
        (lambda plan: plan["channels"]["r2"].update(means="1 2"), "has 8 channels"),
        (lambda plan: plan["model"].update(sha256="0"), "another model"),
        (lambda plan: plan.update(version=99), "Upgrade calib"),
        (lambda plan: plan.update(layers=[]), "in layers, expected 'object'"),
        (lambda plan: plan.pop("ranges"), "'ranges' is missing"),
    ],
)
def test_a_bad_edit_is_named(saved, edit, message):
    with pytest.raises(calib.InputError, match=message):
        saved(edit)


def test_every_field_of_a_plan_survives_its_file(tmp_path):
    stored = plan_file.load_plan(Path(__file__).parents[1] / "stored" / "v1" / "plan.json")
    changes = {"float_type": "float16", "float32_nodes": {"a": "it overflows"}, "integer_only": True}
    changes["origin"] = replace(stored.origin, file="\udce9.onnx", keeps_doubles=True)

    plan_file.save_plan(replace(stored, **changes), tmp_path / "plan.json")

    again = plan_file.load_plan(tmp_path / "plan.json")
    assert {key: getattr(again, key) for key in changes} == changes
    assert (again.revision, again.layers, stored.origin.keeps_doubles) == (1, stored.layers, False)


def test_one_pass_serves_every_method_scheme_and_target(tmp_path, rng):
    model = save(mlp(rng), tmp_path)
    calib.collect_statistics(model, [{"x": feed["x"] ** 3} for feed in noise(rng, 4, 64, 32)], tmp_path / "stats")
    choices = [{"method": name} for name in ("minmax", "percentile", "entropy", "mse")]
    choices += [{"scheme": "qsymm16"}, {"target": "tensorrt"}, {"target": "qnn", "io": "quantized"}]

    written = {
        calib.quantize(model, tmp_path / "stats", options=calib.Options(optimize="coverage", **one)).path.read_bytes()
        for one in choices
    }

    assert len(written) == len(choices)
