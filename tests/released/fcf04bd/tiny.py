from pib_jax import extend

shape = extend.ViTSpec(width=16, depth=2, heads=2, mlp_width=32, patch=8)
extend.add_backbone("tiny", lambda: extend.random_backbone(shape, 16))
