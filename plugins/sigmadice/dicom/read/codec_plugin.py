"""A pydicom decoder plugin that passes the JPEG family to imagecodecs.

pydicom's own plugins for 12-bit and lossless JPEG need either GPL code or python-gdcm, which fails to import when the
working directory has a subdirectory named `dl`.
"""

from pydicom import uid
from pydicom.pixels.decoders.base import DecodeRunner

JPEG_SYNTAXES = (uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit, uid.JPEGLossless, uid.JPEGLosslessSV1)
JPEG_2000_SYNTAXES = (uid.JPEG2000Lossless, uid.JPEG2000, uid.HTJ2KLossless, uid.HTJ2KLosslessRPCL, uid.HTJ2K)
TRANSFER_SYNTAXES = (*JPEG_SYNTAXES, *JPEG_2000_SYNTAXES, *uid.JPEGLSTransferSyntaxes)
JPEG_START_OF_SCAN = b"\xff\xda"
JPEG_END_OF_IMAGE = b"\xff\xd9"


def is_available(transfer_syntax: str) -> bool:
    """Test whether this plugin decodes a transfer syntax. pydicom requires this name.

    Args:
        transfer_syntax: The TransferSyntaxUID.

    Returns:
        Whether it is one of `TRANSFER_SYNTAXES`.
    """
    return transfer_syntax in TRANSFER_SYNTAXES


def decode_frame(codestream: bytes, runner: DecodeRunner) -> bytes:
    """Decompress one frame.

    Args:
        codestream: The compressed frame.
        runner: pydicom's decoding options, which are updated to describe the result.

    Returns:
        The interleaved samples, in the data type that the header declares.

    Raises:
        ValueError: If a JPEG codestream is truncated.
    """
    import imagecodecs

    if runner.transfer_syntax in JPEG_SYNTAXES:
        # libjpeg fills the rest of a truncated frame with grey.
        if JPEG_END_OF_IMAGE not in codestream[codestream.rfind(JPEG_START_OF_SCAN) :]:
            raise ValueError("the JPEG end marker is missing")
        # Equal colour spaces disable libjpeg's conversion; pydicom converts by PhotometricInterpretation.
        colour_space = "RGB" if runner.samples_per_pixel == 3 else None
        samples = imagecodecs.jpeg8_decode(codestream, colorspace=colour_space, outcolorspace=colour_space)
    elif runner.transfer_syntax in JPEG_2000_SYNTAXES:
        samples = imagecodecs.jpeg2k_decode(codestream, planar=False)
        if runner.photometric_interpretation in ("YBR_ICT", "YBR_RCT"):
            runner.set_option("photometric_interpretation", "RGB")
    else:
        samples = imagecodecs.jpegls_decode(codestream)
    runner.set_option("planar_configuration", 0)
    return samples.astype(runner.pixel_dtype, copy=False).tobytes()
