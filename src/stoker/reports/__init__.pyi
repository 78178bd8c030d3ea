from .drawing import COLOURS as COLOURS
from .drawing import box_card as box_card
from .drawing import mask_card as mask_card
from .page import Card as Card
