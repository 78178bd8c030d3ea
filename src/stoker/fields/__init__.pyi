from .field import Field as Field
from .image import Image as Image
from .labels import Classes as Classes
from .labels import Tags as Tags
from .labels import Values as Values
from .text import Text as Text
