from .page import Card as Card
