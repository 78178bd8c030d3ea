# Each class in proportion to the square root of its size: a softer balance.
defaults: [weighted]
power: 0.5
