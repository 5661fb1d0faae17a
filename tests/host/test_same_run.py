"""A run uses the requested settings, and a resume continues the same run."""

import os
import pickle
import resource
import shutil
import signal
from functools import partial

import pytest
import torch

from tests.host.faults import kill_at
from tests.host.harness import IMAGE_COUNT, assert_identical, encode_face, parse_logged_values

KILL_IN_SECOND_EPOCH = partial(kill_at, "step", 5)


def read_saved_files(project):
    return {path: path.read_bytes() for path in project.directory.glob("out/**/*") if path.suffix in (".pt", ".json")}


def test_omitted_settings_come_from_the_checkpoint(project):
    project.append_to_config("config.update(lr=0.1, darface={'recipe': 'darface'})")
    settings = {"recipe": "paper", "margin_list": (1, 0, 0.3), "lr": 0.02}
    project.train(output="expected", **settings).assert_succeeded()
    assert project.train(setup=KILL_IN_SECOND_EPOCH, **settings).failed
    (project.directory / "out" / "resolved_config.json").unlink()
    project.train(resume=True, init_from="expected/model.pt").assert_succeeded()
    assert_identical(project.load_file("out/model.pt"), project.load_file("expected/model.pt"))
    assert project.read_resolved_config()["darface"] == project.read_resolved_config("expected")["darface"]
    assert project.read_resolved_config()["lr"] == 0.02

    snapshot = (project.directory / "out" / "resolved_config.json").read_bytes()
    project.train(resume=True, frequent=7).assert_succeeded()
    assert (project.directory / "out" / "resolved_config.json").read_bytes() == snapshot


def test_a_run_from_scratch_does_not_turn_into_fine_tuning(project):
    project.train(num_epoch=1).assert_succeeded()
    assert not parse_logged_values(
        "anchor", project.train(num_epoch=2, resume=True, init_from="out/model.pt").assert_succeeded()
    )


def test_edited_config_file_takes_effect_on_a_resume(project):
    project.train(num_epoch=1).assert_succeeded()
    project.append_to_config("config['num_epoch'] = 2")
    assert parse_logged_values("DArFace step", project.train(resume=True).assert_succeeded()) == [5, 6, 7, 8]
    project.edit_host_file("configs/base.py", "weight_decay=5e-4", "weight_decay=1e-4")
    assert "weight_decay: expected 0.0005" in project.train(resume=True).assert_refused()


def swap_two_identities(faces):
    for old, new in (("1", "temporary"), ("2", "1"), ("temporary", "2")):
        (faces / old).rename(faces / new)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda faces: (faces / "2").rename(faces / "zoe"), "Class 2 of rec: expected '2'"),
        (lambda faces: shutil.rmtree(faces / "6"), "Class 6 of rec"),
        (swap_two_identities, "the images that the checkpoint was trained on|Classes of rec"),
    ],
)
def test_other_classes_are_refused(project, change, message):
    assert project.train(setup=KILL_IN_SECOND_EPOCH).failed
    snapshot = read_saved_files(project)
    change(project.faces)
    output = project.train(resume=True).assert_refused()
    assert any(text in output for text in message.split("|")) and read_saved_files(project) == snapshot


def test_records_with_other_labels_are_refused(project):
    project.write_records([number % 4 for number in range(32)])
    project.train(num_epoch=1).assert_succeeded()
    project.write_records([(number + 1) % 4 for number in range(32)])
    assert "the images that the checkpoint was trained on" in project.train(resume=True, num_epoch=2).assert_refused()


def test_moved_and_repaired_data_resumes_with_the_allowed_changes(project):
    assert project.train(setup=KILL_IN_SECOND_EPOCH).failed
    moved = project.faces.rename(project.directory / "moved")
    (moved / "0" / "0.png").unlink()
    for image_index in (7, 8):
        (moved / "3" / f"{image_index}.png").write_bytes(encode_face(3, image_index))
    (project.directory / "out").rename(project.directory / "elsewhere")
    changes = {"batch_size": 6, "lr": 0.01, "fp16": True, "tune": False, "num_workers": 1, "sample_rate": 0.9}
    assert "after epoch 1" in project.train(resume=True, rec="moved", output="elsewhere", **changes).assert_succeeded()
    assert project.read_resolved_config("elsewhere")["num_image"] == IMAGE_COUNT + 1


@pytest.mark.parametrize("key", ["drop_path_rate", "log_scale", "val_weight", "eval_mode_bn", "log_dir"])
def test_changed_fork_setting_is_refused_unless_allowed_by_name(project, key):
    project.edit_host_file("configs/base.py", "seed=2048,", f"seed=2048, {key}=0.1,")
    project.edit_host_file("train_v2.py", "    start_epoch = 0", f"    print('value', cfg.{key})\n    start_epoch = 0")
    project.train(num_epoch=1).assert_succeeded()
    changes = {"resume": True, "num_epoch": 2, key: 0.2}
    assert f"{key}: expected 0.1, as in the checkpoint" in project.train(**changes).assert_refused()
    assert "value 0.2" in project.train(allow_resume_changes=[key], **changes).assert_succeeded()
    assert f"{key}: expected 0.2" in project.check(**{**changes, key: 0.3}).assert_refused()


def test_resume_names_the_settings_that_it_cannot_compare(project):
    project.edit_host_file("configs/base.py", "seed=2048,", "seed=2048, pool_token='mean',")
    project.edit_host_file("train_v2.py", "    start_epoch = 0", "    print(cfg.pool_token)\n    start_epoch = 0")
    project.train(num_epoch=1).assert_succeeded()
    assert "not compared with it: pool_token." in project.check(resume=True).assert_succeeded()


def test_checkpoint_that_another_module_loads_is_resumed(project):
    (project.host / "loading.py").write_text("import torch\n\ndef read(path):\n    return torch.load(path)\n")
    project.edit_host_file("train_v2.py", "torch.load(checkpoint_file)", "__import__('loading').read(checkpoint_file)")
    project.train(output="expected").assert_succeeded()
    assert project.train(setup=KILL_IN_SECOND_EPOCH).failed
    assert "Call torch.load in the script itself" in project.train(resume=True, num_epoch=4).assert_refused()
    project.train(resume=True).assert_succeeded()
    assert_identical(project.load_file("out/model.pt"), project.load_file("expected/model.pt"))


def test_script_that_ignores_its_checkpoint_is_refused(project):
    assert project.train(setup=KILL_IN_SECOND_EPOCH).failed
    project.edit_host_file("train_v2.py", "if cfg.resume:", "if cfg.resume and False:")
    assert "starts at step 1" in project.train(resume=True).assert_refused()


def test_an_old_checkpoint_never_replaces_a_newer_model(project):
    project.train(num_epoch=1).assert_succeeded()
    project.train(num_epoch=2, resume=True, save_all_states=False).assert_succeeded()
    snapshot = read_saved_files(project)
    assert "a newer or unrelated model" in project.train(resume=True).assert_refused()
    assert read_saved_files(project) == snapshot


@pytest.mark.parametrize("name", ["last_{rank}.pth", "saves/checkpoint_gpu_{rank}.pt"])
def test_fork_with_its_own_checkpoint_names_resumes_from_them(project, name):
    project.edit_host_file("train_v2.py", "checkpoint_gpu_{rank}.pt", name)
    (project.directory / "out" / "saves").mkdir(parents=True)
    assert project.train(setup=KILL_IN_SECOND_EPOCH, resume=True, recipe="paper").failed
    assert "which has a checkpoint" in project.train().assert_refused()
    assert "darface.recipe: expected 'paper'" in project.train(resume=True, recipe="off").assert_refused()
    assert parse_logged_values("DArFace step", project.train(resume=True).assert_succeeded()) == list(range(5, 13))
    assert project.read_resolved_config()["darface"]["recipe"] == "paper"

    snapshot = read_saved_files(project)
    project.edit_host_file("train_v2.py", "if cfg.resume:", "if cfg.resume and False:")
    assert "starts at step 1" in project.train(resume=True).assert_refused() and read_saved_files(project) == snapshot


@pytest.mark.parametrize(
    ("code", "settings", "recipe"),
    [
        ("config['recipe'] = 'off'", {}, "off"),
        ("config['recipe'] = 'off'", {"recipe": "paper"}, "paper"),
        ("config['darface'] = DArFaceConfig()", {"darface.recipe": "off"}, "off"),
    ],
)
def test_requested_recipe_is_trained(project, code, settings, recipe):
    project.append_to_config(code)
    output = project.train(num_epoch=1, **settings).assert_succeeded()
    assert ("contrastive " in output) == (recipe == "paper")
    assert (
        project.read_resolved_config()["darface"]["recipe"] == recipe
        and project.read_resolved_config()["darface"]["resolution"] is None
    )


@pytest.mark.parametrize(
    ("code", "settings", "message"),
    [
        ("config['init_form'] = 'a.pt'", {}, "Did you mean 'init_from'"),
        ("config['batchsize'] = 4", {}, "Did you mean 'batch_size'"),
        ("config['momentum'] = 0", {}, "momentum: expected 0.9"),
        ("", {"momentum": 0}, "--set momentum"),
        ("", {"total_step": 5}, "Unknown setting"),
        ("", {"dali_aug": True}, "dali=True"),
        ("config['darface'] = DArFaceConfig().to_dict()", {"recipe": "off"}, "would have no effect"),
    ],
)
def test_a_setting_with_no_effect_is_refused(project, code, settings, message):
    project.append_to_config(code)
    assert message in project.check(**settings).assert_refused()


def test_unread_key_is_reported_and_a_numeric_path_stays_a_string(project):
    project.append_to_config("config['author'] = 'me'")
    output = project.check(output="2027_01_04").assert_succeeded()
    assert "sets author, which neither" in output and "output in 2027_01_04" in output


def test_settings_passed_to_attach_are_trained_and_recorded(project):
    project.run_darface("patch", "--host", "host").assert_succeeded()
    project.edit_host_file("train_v2.py", "module_partial_fc, cfg)", "module_partial_fc, {'recipe': 'paper'})")
    assert "Set it only once" in project.train(recipe="off").assert_refused()
    project.train(num_epoch=1, search_steps=2).assert_succeeded()
    assert (
        project.read_resolved_config()["darface"]["weighting"],
        project.read_resolved_config()["darface"]["search_steps"],
    ) == ("sum", 2)


@pytest.mark.parametrize(("verbose", "steps"), [(2000, [12]), (5, [5, 10, 12]), (6, [6, 12])])
def test_the_last_step_is_validated_once(project, verbose, steps):
    project.write_pairs("lfw")
    output = project.train(val_targets=["lfw"], verbose=verbose).assert_succeeded()
    assert [int(line[6:].partition("]")[0]) for line in output.splitlines() if line.startswith("[lfw]")] == steps


def report_backbone_tuning():
    from darface_plugin.host import replacements

    replacements.tune_backbone = lambda backbone: print("tuned the backbone") or backbone


@pytest.mark.parametrize(("settings", "is_tuned"), [({}, True), ({"tune": False}, False), ({"recipe": "off"}, False)])
def test_backbone_and_head_are_replaced_only_with_tune(project, settings, is_tuned):
    project.edit_host_file(
        "train_v2.py", "    start_epoch = 0", "    print(type(module_partial_fc))\n    start_epoch = 0"
    )
    output = project.train(num_epoch=1, setup=report_backbone_tuning, **settings).assert_succeeded()
    assert ("tuned the backbone" in output) == is_tuned
    assert ("partial_fc_v2.PartialFC_V2" in output) != is_tuned


def test_recipe_off_in_the_script_is_not_trained_on_a_tuned_backbone(project):
    project.run_darface("patch", "--host", "host").assert_succeeded()
    project.edit_host_file("train_v2.py", "module_partial_fc, cfg)", "module_partial_fc, {'recipe': 'off'})")
    assert "--set darface.tune=False" in project.train().assert_refused()
    project.train(num_epoch=1, tune=False).assert_succeeded()


def test_a_damaged_validation_image_is_found_before_the_run(project):
    project.write_pairs("lfw")
    images, same = pickle.loads((project.faces / "lfw.bin").read_bytes())
    (project.faces / "lfw.bin").write_bytes(pickle.dumps(([*images[:-1], b""], same)))
    assert "image 39 of faces/lfw.bin" in project.check(val_targets=["lfw"]).assert_refused()


@pytest.mark.skipif(not hasattr(torch.amp, "GradScaler"), reason="needs a gradient scaler for the CPU")
@pytest.mark.parametrize("recipe", ["darface", "off"])
def test_run_continues_after_an_overflow_on_one_rank(project, recipe):
    project.edit_host_file("train_v2.py", "torch.cuda.amp.GradScaler(", "torch.amp.GradScaler('cpu', 1.0, ")
    project.edit_host_file("train_v2.py", "backbone(img)", "backbone(img, rank == 1 and global_step == 2)")
    project.edit_host_file(
        "backbones/__init__.py", "images):\n", "images, overflow=False):\n        images = images / (not overflow)\n"
    )
    output = project.train(ranks=2, fp16=True, recipe=recipe, curriculum="steps", search=True).assert_succeeded()
    assert all(value.isfinite().all() for value in project.load_file("out/model.pt").values())
    rank_1_weights = project.load_file("out/checkpoint_gpu_1.pt")["state_dict_backbone"]
    assert all(value.isfinite().all() for value in rank_1_weights.values()) == (recipe != "off")
    assert not any(parse_logged_values("random_share", output))


def test_random_share_counts_all_ranks(project):
    project.edit_host_file(
        "backbones/__init__.py",
        "hidden.float()",
        "hidden.float() * (self.training or torch.distributed.get_rank() == 0)",
    )
    output = project.train(ranks=2, num_epoch=1, curriculum="steps", search=True).assert_succeeded()
    assert set(parse_logged_values("random_share", output)) == {0.5}


def test_resharding_keeps_the_statistics_of_rank_0(project):
    project.train(ranks=2, num_epoch=1).assert_succeeded()
    model = project.load_file("out/model.pt")
    project.train(resume=True).assert_succeeded()
    assert_identical(project.load_file("out/model.pt"), model)


def limit_file_size(rank):
    if int(os.environ.get("RANK", 0)) == rank:
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (2_000_000, 2_000_000))


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_failed_save_is_one_message_and_loses_nothing(project, ranks):
    project.train(ranks=ranks, num_epoch=1).assert_succeeded()
    snapshot = {path: data for path, data in read_saved_files(project).items() if path.suffix == ".pt"}
    project.edit_host_file("train_v2.py", '"epoch": epoch + 1,', '"epoch": epoch + 1, "large": torch.ones(10**6),')
    output = project.train(
        ranks=ranks, num_epoch=2, resume=True, setup=partial(limit_file_size, ranks - 1)
    ).assert_refused()
    assert "File too large" in output or "Another rank" in output
    assert {path: path.read_bytes() for path in project.directory.glob("out/*.pt*")} == snapshot


def train_twice_in_one_process():
    import sys

    from darface_plugin.cli import app

    def get_process_state():
        return (
            torch.save,
            torch.load,
            torch.Tensor.to,
            torch.cuda.Stream,
            signal.getsignal(signal.SIGTERM),
            *sys.path,
            *sys.argv,
        )

    snapshot = get_process_state()
    for output in ("first", "second"):
        app(["train", "job.py", "--host", "host", "--set", f"output={output}"], standalone_mode=False)
        assert get_process_state() == snapshot and not {"backbones", "configs.base", "mxnet"} & set(sys.modules)


def test_run_restores_the_global_state_of_its_process(project):
    project.run_darface("--version", setup=train_twice_in_one_process).assert_succeeded()
    assert_identical(project.load_file("first/model.pt"), project.load_file("second/model.pt"))
