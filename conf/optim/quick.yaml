# AdamW at a high rate: for small networks that learn word embeddings from scratch.
defaults: [adamw]
lr: 0.004
