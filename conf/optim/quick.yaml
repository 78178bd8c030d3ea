# AdamW with a high learning rate. Use it for small networks that learn word embeddings from scratch.
defaults: [adamw]
lr: 0.004
