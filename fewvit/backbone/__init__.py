"""The shared backbone. Only this package knows the insides of timm."""
