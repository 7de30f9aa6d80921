"""Another CUDA library in the process, as small as can be, on the simulated driver."""

import ctypes
from contextlib import contextmanager
from ctypes import byref, c_size_t, c_void_p

import numpy as np

DRIVER = ctypes.CDLL("libcuda.so")
COUNTERS = "kernels launches replays graphs updates to_device to_host pageable waits allocations"
COUNTERS += " products"
CUDA = 2


def call(name, *arguments):
    assert getattr(DRIVER, name)(*arguments) == 0, name


def make(name, *arguments):
    handle = c_void_p()
    call(name, byref(handle), *arguments)
    return handle.value


call("cuInit", 0)
call("cuCtxSetCurrent", c_void_p(make("cuDevicePrimaryCtxRetain", 0)))


@contextmanager
def counted():
    """Gives a dict, which ends up with what this thread has asked of the driver meanwhile."""

    def read(name):
        total = ctypes.c_uint64()
        call("cudaSimCount", name.encode(), byref(total))
        return total.value

    counts = {name: read(name) for name in COUNTERS.split()}
    yield counts
    counts.update({name: read(name) - before for name, before in counts.items()})


class Stream:
    """One that does not wait for the default stream."""

    def __init__(self):
        self.cuda_stream = make("cuStreamCreate", 1)

    def write(self, address, array):
        data = array.tobytes()
        call("cuMemcpyHtoDAsync_v2", c_void_p(address), data, c_size_t(len(data)), self._handle())

    def copy(self, to, source, size):
        call("cuMemcpyDtoDAsync_v2", c_void_p(to), c_void_p(source), c_size_t(size), self._handle())

    def read(self, address, shape, dtype=np.float32):
        array = np.empty(shape, dtype)
        host, size = c_void_p(array.ctypes.data), c_size_t(array.nbytes)
        call("cuMemcpyDtoHAsync_v2", host, c_void_p(address), size, self._handle())
        return array

    def precede(self, other):
        event = c_void_p(make("cuEventCreate", 2))
        call("cuEventRecord", event, self._handle())
        call("cuStreamWaitEvent", c_void_p(other), event, 0)

    def _handle(self):
        return c_void_p(self.cuda_stream)


class Header(ctypes.Structure):
    """The start of DLPack's tensor."""

    _fields_ = (
        ("data", c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("rank", ctypes.c_int32),
        ("dtype", ctypes.c_uint8 * 4),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
    )


def header(capsule):
    get = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)
    return Header.from_address(
        get(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
    )


class Buffer:
    """A copy of an array, which its stream has yet to write. It starts `offset` bytes in."""

    def __init__(self, array, stream=None, offset=0):
        self.array, self.stream = array, stream or Stream()
        self.address = make("cuMemAlloc_v2", c_size_t(array.nbytes + offset + 1)) + offset
        self.stream.write(self.address, array)


class WithDLPack(Buffer):
    ordinal = 0

    def __dlpack_device__(self):
        return CUDA, self.ordinal

    def __dlpack__(self, stream):
        self.stream.precede(stream)
        capsule = self.array.__dlpack__()
        tensor = header(capsule)
        tensor.data, tensor.device[0] = self.address, CUDA
        return capsule


class WithInterface(Buffer):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.__cuda_array_interface__ = self.array.__array_interface__ | {
            "data": (self.address, False),
            "stream": self.stream.cuda_stream,
        }
