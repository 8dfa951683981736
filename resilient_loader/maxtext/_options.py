"""Why some of the loader's options do not apply under MaxText."""

_OWN_ARRAYS = "MaxText builds the global arrays itself"
REFUSALS = {
    "workers": "it would change MaxText's batches; set grain_worker_count",
    "uneven": "set MaxText's generate_padding_batch_train or generate_padding_batch_eval",
    "data_shards": "MaxText cuts the data into shards itself",
    "sharding": _OWN_ARRAYS,
    "mask_key": _OWN_ARRAYS,
    "device_prefetch": _OWN_ARRAYS,
}
