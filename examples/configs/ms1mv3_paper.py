"""The paper's recipe on MS1MV3."""

from easydict import EasyDict

config = EasyDict(
    darface={"recipe": "paper"},
    rec="data/ms1m-retinaface-t1",
    output="work_dirs/ms1mv3_paper",
    network="r100",
    margin_list=(1.0, 0.5, 0.0),
    optimizer="sgd",
    lr=0.2,
    weight_decay=5e-4,
    num_epoch=28,
    # The paper does not state these. On eight GPUs the total batch size is 2,048, as ARoFace's lr scaling implies.
    batch_size=256,
    warmup_epoch=0,
    sample_rate=1.0,
    fp16=True,
    val_targets=[],
)
