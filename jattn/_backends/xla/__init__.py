"""The family of blocked plain JAX. It serves every op, device and input, with memory linear in length."""

from jattn._backends.family import Family

_OPS = {
    "attention": "jattn._backends.xla.attention:attention",
    "attention_gradients": "jattn._backends.xla.attention_gradients:attention_gradients",
    "latent_attention": "jattn._backends.xla.attention:attention",
    "latent_attention_gradients": "jattn._backends.xla.attention_gradients:latent_attention_gradients",
    "select_keys": "jattn._backends.xla.selection:select_keys",
    "append": "jattn._backends.xla.append:append",
    "extract": "jattn._backends.xla.append:extract",
    "commit": "jattn._backends.xla.append:commit",
    "latent_append": "jattn._backends.xla.latent_append:latent_append",
    "latent_extract": "jattn._backends.xla.latent_append:latent_extract",
    "rotate": "jattn._backends.xla.rows:rotate",
    "convert": "jattn._backends.xla.rows:convert",
    "fit_descales": "jattn._backends.xla.rows:fit_descales",
    "tabulate": "jattn._backends.xla.tabulate:tabulate",
    "join_offsets": "jattn._backends.xla.join_offsets:join_offsets",
    "merge": "jattn._backends.xla.merge:merge",
    "merge_gradients": "jattn._backends.xla.merge:merge_gradients",
    "linear": "jattn._backends.xla.linear:linear",
    "linear_gradients": "jattn._backends.xla.linear_gradients:linear_gradients",
    "gated_gradients": "jattn._backends.xla.linear_gradients:linear_gradients",
    "move_states": "jattn._backends.xla.linear:move_states",
    "live_lengths": "jattn._backends.xla.linear:live_lengths",
    "convolution": "jattn._backends.xla.convolution:convolution",
    "convolution_gradients": "jattn._backends.xla.convolution:convolution_gradients",
    "first_windows": "jattn._backends.xla.convolution:first_windows",
    "verify": "jattn._backends.xla.drafts:verify",
    "replay": "jattn._backends.xla.drafts:replay",
}

FAMILY = Family(("xla",), _OPS, obstacle=lambda _call, _target: None)
