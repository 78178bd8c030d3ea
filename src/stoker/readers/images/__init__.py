"""The reader of images, and the ways to find them: class folders, lists and CIFAR."""
