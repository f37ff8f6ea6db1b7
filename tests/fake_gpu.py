"""A stand-in for the CUDA driver that records its calls, and arrays that claim to be on a GPU."""

import ctypes
from collections import Counter, defaultdict
from ctypes import POINTER, c_char_p, c_float, c_int, c_uint32, c_uint64, c_void_p
from itertools import count
from types import SimpleNamespace

_capsule_pointer = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_UNTYPED = ctypes.CDLL(None)._FuncPtr  # As a real library's functions are, to their callers.


class OnGpu:
    def __init__(self, array, device=0):
        self.array, self.device = array, device

    def __dlpack_device__(self):
        return 2, self.device

    def __dlpack__(self, **_):
        capsule = self.array.__dlpack__()
        fields = ctypes.cast(_capsule_pointer(capsule, b"dltensor"), POINTER(c_int))
        fields[2], fields[3] = self.__dlpack_device__()
        return capsule


def _c(*argument_types):
    def declare(method):
        method.prototype = ctypes.CFUNCTYPE(c_int, *argument_types)
        return method

    return declare


class FakeDriver:
    """A machine with H100s. `contexts` is the stack of current devices.

    A launch takes `LAUNCH_MICROSECONDS` of its stream's time. `alive` holds the handles of what
    must be destroyed.
    """

    LAUNCH_MICROSECONDS = 7
    shared_bytes, version = 227 * 1024, 13000

    def __init__(self):
        self.launches, self.tensor_maps, self.loads, self.shared_limits = [], [], 0, []
        self.contexts, self.launch_status, self.read_parameters = [], 0, lambda parameters: None
        self._names, self._message = [], ctypes.create_string_buffer(b"made-up failure")
        self.alive, self._handles, self._clocks, self._capturing = {}, count(1000), Counter(), {}
        self.unloads, self._user_objects, self._graph_objects = 0, {}, defaultdict(list)
        methods = {n: m for n, m in vars(FakeDriver).items() if hasattr(m, "prototype")}
        functions = {
            name: method.prototype(method.__get__(self)) for name, method in methods.items()
        }
        self.library = SimpleNamespace(
            **{name: ctypes.cast(function, _UNTYPED) for name, function in functions.items()}
        )

    @_c(c_int)
    def cuInit(self, flags):
        return 0

    @_c(c_int, POINTER(c_void_p))
    def cuGetErrorString(self, status, text):
        is_known = status < 1000
        text[0] = ctypes.addressof(self._message) if is_known else None
        return 0 if is_known else 1

    @_c(POINTER(c_int), c_int, c_int)
    def cuDeviceGetAttribute(self, value, attribute, device):
        value[0] = {16: 132, 38: 2**20, 75: 9, 76: 0, 97: self.shared_bytes}[attribute]
        return 0

    @_c(POINTER(c_int))
    def cuDeviceGetCount(self, number):
        number[0] = 2
        return 0

    @_c(POINTER(c_int))
    def cuDriverGetVersion(self, version):
        version[0] = self.version
        return 0

    @_c(c_void_p, c_int, c_int)
    def cuDeviceGetName(self, name, size, device):
        ctypes.memmove(name, b"Fake\0", 5)
        return 0

    @_c(POINTER(c_int))
    def cuCtxGetDevice(self, device):
        if self.contexts:
            device[0] = self.contexts[-1]
        return 0 if self.contexts else 201

    @_c(POINTER(c_uint64), c_int)
    def cuDevicePrimaryCtxRetain(self, context, device):
        context[0] = 100 + device
        return 0

    @_c(c_uint64)
    def cuCtxPushCurrent_v2(self, context):
        self.contexts.append(context - 100)
        return 0

    @_c(c_void_p)
    def cuCtxPopCurrent_v2(self, context):
        self.contexts.pop()
        return 0

    @_c(POINTER(c_uint64), c_void_p)
    def cuLibraryLoadData(self, library, image):
        self.loads += 1
        library[0] = 1
        return 0 if ctypes.string_at(image, 4) == b"\x7fELF" else 200

    @_c(c_uint64)
    def cuLibraryUnload(self, library):
        self.unloads += 1
        return 0

    @_c(c_uint64, POINTER(c_int))
    def cuStreamIsCapturing(self, stream, status):
        status[0] = stream in self._capturing
        return 0

    @_c(c_uint64, POINTER(c_int), c_void_p, POINTER(c_uint64))
    def cuStreamGetCaptureInfo_v2(self, stream, status, _, graph):
        status[0], graph[0] = stream in self._capturing, stream  # It stands for the graph, for now.
        return 0

    @_c(POINTER(c_uint64), c_void_p, ctypes.CFUNCTYPE(None, c_void_p))
    def cuUserObjectCreate(self, made, pointer, destructor):
        made[0] = next(self._handles)
        self._user_objects[made[0]] = destructor, pointer
        return 0

    @_c(c_uint64, c_uint64)
    def cuGraphRetainUserObject(self, graph, made):
        self._graph_objects[graph].append(self._user_objects.pop(made))
        return 0

    @_c(POINTER(c_uint64), c_uint64, c_char_p)
    def cuLibraryGetKernel(self, kernel, library, name):
        self._names.append(name.decode())
        kernel[0] = len(self._names)
        return 0

    @_c(c_int, c_int, c_uint64, c_int)
    def cuKernelSetAttribute(self, attribute, value, kernel, device):
        self.shared_limits.append((device, value))
        return 0

    @_c(
        *(c_uint64, c_int, c_int, c_uint64, POINTER(c_uint64), POINTER(c_uint64)),
        *(POINTER(c_uint32), POINTER(c_uint32), c_int, c_int),
    )
    def cuTensorMapEncodeTiled(self, out, _, rank, base, extents, strides, box, __, ___, swizzle):
        described = (base, extents[:rank], strides[: rank - 1], box[:rank], swizzle)
        self.tensor_maps.append(described)
        return out % 128

    @_c(c_uint64, *[c_uint32] * 7, c_uint64, POINTER(c_void_p))
    def cuLaunchKernel(self, kernel, *rest):
        self.launches.append(
            SimpleNamespace(
                name=self._names[kernel - 1],
                grid=rest[:3],
                block=rest[3:6],
                shared=rest[6],
                stream=rest[7],
                device=self.contexts[-1],
                parameters=self.read_parameters(rest[8]),
            )
        )
        if rest[7] in self._capturing:
            self._capturing[rest[7]] += 1
        else:
            self._clocks[rest[7]] += self.LAUNCH_MICROSECONDS
        return self.launch_status

    def _create(self, place, contents=None):
        place[0] = next(self._handles)
        self.alive[place[0]] = contents
        return 0

    @_c(c_uint64)
    def _destroy(self, handle):
        del self.alive[handle]
        for destructor, pointer in self._graph_objects.pop(handle, ()):
            destructor(pointer)
        return 0

    cuEventDestroy_v2 = cuStreamDestroy_v2 = cuModuleUnload = _destroy
    cuGraphDestroy = cuGraphExecDestroy = _destroy

    @_c(POINTER(c_uint64), c_int)
    def cuEventCreate(self, event, flags):
        return self._create(event)

    cuStreamCreate = cuEventCreate

    @_c()
    def cuCtxSynchronize(self):
        return 0

    cuDevicePrimaryCtxRelease_v2 = cuEventSynchronize = cuGraphUpload = cuCtxSynchronize

    @_c(c_uint64, c_uint64)
    def cuEventRecord(self, event, stream):
        self.alive[event] = self._clocks[stream]
        return 0

    @_c(POINTER(c_float), c_uint64, c_uint64)
    def cuEventElapsedTime(self, milliseconds, start, end):
        milliseconds[0] = (self.alive[end] - self.alive[start]) / 1000
        return 0

    @_c(c_uint64, c_int)
    def cuStreamBeginCapture_v2(self, stream, mode):
        self._capturing[stream] = 0
        return 0 if stream else 900

    @_c(c_uint64, POINTER(c_uint64))
    def cuStreamEndCapture(self, stream, graph):
        self._create(graph, self._capturing.pop(stream))
        self._graph_objects[graph[0]] = self._graph_objects.pop(stream, [])
        return 0

    @_c(c_uint64, c_void_p, POINTER(c_uint64))
    def cuGraphGetNodes(self, graph, nodes, number):
        number[0] = self.alive[graph]
        return 0

    @_c(POINTER(c_uint64), c_uint64, c_uint64)
    def cuGraphInstantiateWithFlags(self, executable, graph, flags):
        return self._create(executable, self.alive[graph])

    @_c(c_uint64, c_uint64)
    def cuGraphLaunch(self, executable, stream):
        self._clocks[stream] += self.alive[executable] * self.LAUNCH_MICROSECONDS
        return 0

    @_c(POINTER(c_uint64), c_void_p)
    def cuModuleLoadData(self, module, image):
        return self._create(module) if ctypes.string_at(image, 4) == b"\x7fELF" else 200

    @_c(POINTER(c_uint64), c_uint64, c_char_p)
    def cuModuleGetFunction(self, function, module, name):
        function[0] = module
        return 0

    @_c(c_uint64, c_int, c_int)
    def cuFuncSetAttribute(self, function, attribute, value):
        self.alive[function] = value
        return 0

    @_c(POINTER(c_int), c_uint64, POINTER(c_uint32))
    def cuOccupancyMaxActiveClusters(self, clusters, function, config):
        """Six groups of 22 multiprocessors, each of which fits one block."""
        attribute = ctypes.cast(config[10] | config[11] << 32, POINTER(c_uint32))
        clusters[0] = 6 * (22 // attribute[2])
        fills_one = self.alive[function] == config[6] == 227 * 1024
        return 0 if fills_one and (config[12], attribute[0]) == (1, 4) else 1
