"""Units of length, as file headers spell them."""

_SYMBOLS = {1e-6: ("nm",), 1e-3: ("um", "\u00b5m", "\u03bcm", "\\u00B5m"), 1.0: ("mm",), 10.0: ("cm",), 1000.0: ("m",)}
_NAMES = {
    1e-6: ("nanometer", "nanometre"),
    1e-3: ("micron", "micrometer", "micrometre"),
    1.0: ("millimeter", "millimetre"),
    10.0: ("centimeter", "centimetre"),
    1000.0: ("meter", "metre"),
}
MILLIMETRES_BY_UNIT = {
    unit: millimetres
    for millimetres, names in _NAMES.items()
    for unit in (*_SYMBOLS[millimetres], *names, *(f"{name}s" for name in names))
}
