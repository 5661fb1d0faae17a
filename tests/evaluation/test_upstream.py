"""The plugin's metrics against insightface's own code.

Set DARFACE_TEST_FACES to a directory of identities to compare on real faces, and DARFACE_TEST_MODEL to a trained
MobileFaceNet's model.pt. The two 1:N scripts of recognition/_evaluation_/ijb go in a directory `ijb` beside the host.
"""

import datetime
import heapq
import math
import os
import re
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from benchmarks.scoring import load_definitions
from darface_plugin.data.images import read_image
from darface_plugin.data.pairs import load_pairs
from darface_plugin.data.template import align_face
from darface_plugin.evaluation.embedding import embed_images
from darface_plugin.evaluation.folder import FaceSet
from darface_plugin.evaluation.ijb import IJB, embed_templates, evaluate_ijb
from darface_plugin.evaluation.pairs import compute_pair_accuracy
from darface_plugin.evaluation.scores import compute_pair_scores
from darface_plugin.models import load_model
from darface_plugin.models.networks import infer_network
from tests.evaluation import sets

pytestmark = pytest.mark.upstream


def unload_backbones():
    for name in list(sys.modules):
        if name.split(".")[0] == "backbones":
            del sys.modules[name]


@pytest.fixture(scope="module")
def backbones(upstream):
    """The host's package. It is unloaded afterwards, because other tests import another package of that name."""
    unload_backbones()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "dont_write_bytecode", True)
        patch.syspath_prepend(str(upstream))
        yield __import__("backbones")
    unload_backbones()


@pytest.fixture(scope="module")
def faces():
    """The labels and the images."""
    if "DARFACE_TEST_FACES" not in os.environ:
        return sets.draw_faces(people=12, images_per_identity=5)
    face_set = FaceSet.from_folder(os.environ["DARFACE_TEST_FACES"])
    labels = face_set.labels[:300]
    return labels, np.stack([face_set.conditions["clean"](index) for index in range(len(labels))])


@pytest.fixture(scope="module")
def model_file(backbones, faces, tmp_path_factory):
    if "DARFACE_TEST_MODEL" in os.environ:
        return os.path.abspath(os.environ["DARFACE_TEST_MODEL"])
    torch.manual_seed(0)
    module = backbones.get_model("mbf")
    _, images = faces
    calibration_batch = torch.from_numpy(images[::2][:32]).permute(0, 3, 1, 2) / 127.5 - 1
    torch.optim.swa_utils.update_bn([calibration_batch], module)
    path = tmp_path_factory.mktemp("model") / "model.pt"
    torch.save(module.state_dict(), path)
    return path


@pytest.fixture(scope="module")
def embed(upstream, model_file):
    """The model, with a cache of each image's embedding."""
    model = load_model(model_file, host=upstream, device="cpu")
    cache = {}

    def embed_with_cache(images):
        keys = [hash(image.numpy().tobytes()) for image in images]
        uncached_indices = [index for index, key in enumerate(keys) if key not in cache]
        if uncached_indices:
            cache.update(zip([keys[index] for index in uncached_indices], model(images[uncached_indices])))
        return torch.stack([cache[key] for key in keys])

    return embed_with_cache


@pytest.fixture(scope="module")
def ijb_directory(faces, tmp_path_factory):
    root = tmp_path_factory.mktemp("ijb") / "IJBC"
    sets.write_ijb(root, *faces, distortion=1)
    return root


@pytest.fixture
def script_directory(upstream):
    if not (upstream.parent / "ijb" / "ijb_1n.py").exists():
        pytest.skip(f"needs insightface's 1:N scripts in {upstream.parent / 'ijb'}")
    return upstream.parent / "ijb"


def test_pair_accuracy_equals_verification_test(upstream, faces, embed, tmp_path):
    import sklearn.preprocessing
    from sklearn.model_selection import KFold

    # The host's `interp1d` call fails on current SciPy. It only computes a value that `test` discards.
    interpolate = SimpleNamespace(interp1d=lambda x, y, kind: lambda far: np.interp(far, x, y))
    verification = load_definitions(
        upstream / "eval" / "verification.py", datetime=datetime, sklearn=sklearn, KFold=KFold, interpolate=interpolate
    )
    labels, images = faces
    image_indices = sets.write_pairs(tmp_path / "set.bin", labels, images, pair_count=605)
    pairs = load_pairs(tmp_path / "set.bin")
    pair_images = torch.from_numpy(images[image_indices.ravel()]).permute(0, 3, 1, 2).float()
    dataset = ([pair_images, pair_images.flip(3)], pairs.same.tolist())
    _, _, expected_accuracy, expected_std, expected_norm, _ = verification.test(dataset, embed, 64)

    result = compute_pair_accuracy(embed, pairs)
    print(f"accuracy {result.accuracy} against {expected_accuracy}")
    assert (result.accuracy, result.std) == pytest.approx((expected_accuracy, expected_std), abs=1e-12)
    assert result.mean_norm == pytest.approx(expected_norm)


def test_scores_and_tar_equal_eval_ijbc(upstream, model_file, embed, ijb_directory, tmp_path):
    command = [sys.executable, "-B", "-m", "darface_plugin", "run", str(upstream / "eval_ijbc.py"), "--network", "mbf"]
    options = ["--model-prefix", str(model_file), "--image-path", str(ijb_directory), "--batch-size", "16"]
    cpu_environment = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    output = subprocess.check_output([*command, *options], cwd=tmp_path, env=cpu_environment, text=True)

    ijb = IJB.from_folder(ijb_directory)
    templates = embed_templates(embed, ijb, title="m")
    expected_scores = np.load(tmp_path / "insightface" / "ijbc.npy")
    differences = np.abs(compute_pair_scores(templates, templates, *ijb.pairs) - expected_scores)
    print(f"largest difference over {len(differences)} scores: {differences.max():.1e}")
    assert differences.max() < 1e-5

    table_line = next(line for line in output.splitlines() if "ijbc-IJBC" in line)
    expected_tars = re.findall(r"\d+\.\d\d", table_line)[::-1]
    rows = evaluate_ijb(embed, ijb, model="m").rows
    tars = [f"{row['value']:.2f}" for row in rows if row["condition"] == "1:1 nearest FAR"]
    assert len(tars) >= 2
    assert tars == expected_tars[: len(tars)]


def test_ranks_equal_both_identification_scripts(script_directory, embed, ijb_directory, capsys):
    from sklearn.preprocessing import normalize

    ijb = IJB.from_folder(ijb_directory)
    values = sets.get_figures(evaluate_ijb(embed, ijb, model="m"))
    crops = [align_face(read_image(path, None), landmarks) for path, landmarks in zip(ijb.images, ijb.landmarks)]
    vectors = embed_images(embed, crops.__getitem__, len(crops), title="m").vectors * ijb.detector_scores[:, None]
    templates, media = np.loadtxt(ijb_directory / "meta" / "ijbc_face_tid_mid.txt", int, usecols=(1, 2)).T

    def read_template_list(name):
        path = ijb_directory / "meta" / f"ijbc_1N_{name}.csv"
        return np.loadtxt(path, int, delimiter=",", skiprows=1, usecols=(0, 1))

    def pool_with_script(script, template_list):
        features, _, subjects = script.image2template_feature(vectors, templates, media, *template_list.T)
        return features, subjects

    probe_list = read_template_list("probe_mixed")
    gallery_lists = [read_template_list("gallery_G1"), read_template_list("gallery_G2")]

    ijb_1n = load_definitions(script_directory / "ijb_1n.py", math=math, heapq=heapq)
    probes, probe_ids = pool_with_script(ijb_1n, probe_list)
    gallery, gallery_ids = pool_with_script(ijb_1n, np.vstack(gallery_lists))
    ijb_1n.evaluation(probes, gallery, ijb_1n.gen_mask(probe_ids, gallery_ids))
    merged_rates = dict(re.findall(r"top(\d+) = (\S+)", capsys.readouterr().out))

    ijb_evals = load_definitions(
        script_directory / "ijb_evals.py", normalize=normalize, tqdm=lambda items, *_, **__: items
    )
    probes, probe_ids = pool_with_script(ijb_evals, probe_list)
    hit_counts = np.zeros(2)
    for gallery_list in gallery_lists:
        gallery, gallery_ids = pool_with_script(ijb_evals, gallery_list)
        hit_counts += ijb_evals.evaluation_1N(probes, gallery, probe_ids, gallery_ids)[:2]

    print(merged_rates, hit_counts / len(probes))
    for rank, hit_count in zip((1, 5), hit_counts):
        assert values["1:N merged galleries", f"rank{rank}"] == pytest.approx(100 * float(merged_rates[str(rank)]))
        assert values["1:N separate galleries", f"rank{rank}"] == pytest.approx(100 * hit_count / len(probes))


@pytest.mark.parametrize("name", ["r18", "r34", "r50", "r100", "r200", "r2060", "mbf", "mbf_large"])
def test_network_is_inferred_from_its_weights(backbones, name):
    with torch.device("meta"):
        assert infer_network(backbones.get_model(name).state_dict()) == name


@pytest.mark.parametrize("name", ["r18", "mbf", "vit_t_dp005_mask0"])
def test_host_model_of_any_embedding_size_loads_without_a_network_name(upstream, backbones, tmp_path, name):
    module = backbones.get_model(name, num_features=64).eval()
    torch.save(module.state_dict(), tmp_path / "model.pt")
    images = torch.rand(2, 3, 112, 112)
    assert torch.allclose(load_model(tmp_path / "model.pt", host=upstream, device="cpu")(images), module(images))
