# Sample each class in proportion to the square root of its size, which is milder than weighted.
defaults: [weighted]
power: 0.5
