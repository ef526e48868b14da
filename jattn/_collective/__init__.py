"""The ops that exchange data along a mesh axis. Like `lax.psum`, they are called inside a `shard_map`."""
