"""A prepared layer: the library's own module, whose tensors all lie in one plain parameter.

Where those bytes are decides what the layer's attributes give:

| State    | The bytes are                     | `layer.weight` is | A change to it           |
|----------|-----------------------------------|-------------------|--------------------------|
| whole    | in the parameter, before sharding | the library's own | is packed into new bytes |
| sharded  | a shard on each rank              | a `Placeholder`   | raises                   |
| gathered | in FSDP's buffer, for one pass    | the library's own | raises, or is lost       |
| damaged  | cast, overwritten or never loaded | a `Placeholder`   | raises, until a load     |

FSDP moves a layer from whole to sharded, and then between sharded and gathered. Nothing records the
state: `Location.find` reads it off the parameter, each time that it is needed.

`Layer` owns the rest, and none of these knows of it or of each other's fields:

- `Weights` has the library's objects: `Views` of the bytes, or placeholders. It has a `Location`.
- `Guard` catches a forward that keeps its weight.
- `Original` has the library's ways of saving and loading, which are set aside.

Two modules call back into their `Layer`, since only they see what torch does: the `Carrier`, which
holds the parameter, and the library's module, whose class has gained `Routed`.
"""
