"""For `python -m kauldron.main --cfg=...`."""

from kauldron import konfig

with konfig.imports():
    import optax
    import records
    from kauldron import kd


def get_config():
    cfg = kd.train.Trainer()
    cfg.num_train_steps = 24
    cfg.train_ds = kd.data.py.DataSource(
        data_source=records.Points(), shuffle=True, batch_size=8, num_workers=2
    )
    cfg.model = kd.nn.ExternalModule(
        model=konfig.ConfigDict({"__qualname__": "flax.linen:Dense", "features": 1}),
        keys="batch.x",
    )
    cfg.train_losses = {"error": kd.losses.L2(preds="preds", targets="batch.y")}
    cfg.optimizer = optax.adam(learning_rate=0.01)
    cfg.checkpointer = kd.ckpts.Checkpointer(save_interval_steps=12)
    return cfg
