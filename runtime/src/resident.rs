//! Tensors that stay in a device's memory between calls.

use std::any::Any;
use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use tenfuse_ir::{
    Address, DType, Device, DeviceStream, Memory, Queue, Result, Tensor, TensorType, ensure,
};

use crate::frame::Shape;
use crate::memory::with_headroom;

/// What a tensor in the host's memory calls its device.
const HOST: &str = "cpu";

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A device, which the tensors in its memory keep open.
pub struct Home {
    /// For copies outside any call. It is opened when one is needed.
    queue: Mutex<Option<Box<dyn Queue>>>,
    /// Last, since the queue must go before it.
    device: Box<dyn Device>,
}

impl Home {
    /// Shares a device.
    pub fn new(device: Box<dyn Device>) -> Arc<Self> {
        Arc::new(Self { queue: Mutex::default(), device })
    }

    /// The device.
    pub fn device(&self) -> &dyn Device {
        &*self.device
    }

    /// Runs work after what `stream` has been given, and waits for it.
    fn with_queue(
        &self,
        stream: Option<DeviceStream>,
        work: impl FnOnce(&mut dyn Queue) -> Result<()>,
    ) -> Result<()> {
        let mut slot = lock(&self.queue);
        let queue = slot.take().map_or_else(|| self.device.queue(), Ok)?;
        let queue = &mut **slot.insert(queue);
        let done = queue.use_stream(stream).and_then(|()| work(queue));
        let finished = queue.finish().map(drop);
        done.and(finished).and(queue.use_stream(None))
    }

    /// Waits for what a stream has been given.
    pub fn wait_for(&self, stream: Option<DeviceStream>) -> Result<()> {
        self.with_queue(stream, |_| Ok(()))
    }

    /// Copies a tensor to the device.
    pub fn upload(self: &Arc<Self>, tensor: &Tensor) -> Result<DeviceTensor> {
        let block = DeviceRecycler::default().lease(self, tensor.bytes().len(), None)?;
        let uploaded = DeviceTensor::on_device(tensor.dtype(), tensor.shape(), block, None);
        // SAFETY: nothing else has the new tensor.
        unsafe { uploaded.copy_from(&tensor.clone().into()) }.map(|()| uploaded)
    }

    /// A tensor in another library's memory, which is ready after the work that `stream` has been
    /// given.
    ///
    /// # Safety
    /// The elements must be there, in row-major order, until `owner` is dropped and the calls that
    /// were given a stream have ended on it.
    pub unsafe fn borrow(
        self: &Arc<Self>,
        address: Address,
        (dtype, shape): (DType, &[usize]),
        stream: Option<DeviceStream>,
        owner: Box<dyn Any + Send + Sync>,
    ) -> Result<DeviceTensor> {
        if Tensor::bytes_needed(dtype, shape)? > 0 {
            let (holder, own) = (self.device.holder(address)?, self.device.name());
            ensure!(
                holder == own,
                Input,
                "the tensor is on {holder}, but the module runs on {own}"
            );
        }
        let block = Block::new(address, Keeper::Foreign { _owner: owner }, self);
        Ok(DeviceTensor::on_device(dtype, shape, block, stream))
    }
}

/// The streams that may have work queued on some memory.
#[derive(Clone, Copy, PartialEq)]
enum Users {
    None,
    One(DeviceStream),
    Any,
}

impl Users {
    /// Adds a stream, or an unknown one.
    fn add(&mut self, stream: Option<DeviceStream>) {
        let new = stream.map_or(Self::Any, Self::One);
        *self = if *self == Self::None || *self == new { new } else { Self::Any };
    }

    /// Whether their work is sure to come before later work on `stream`, or on a stream of our own.
    fn precede(self, stream: Option<DeviceStream>) -> bool {
        self == Self::None || Some(self) == stream.map(Self::One)
    }
}

/// Memory of our own.
struct Allocation {
    memory: Box<dyn Memory>,
    capacity: usize,
    users: Mutex<Users>,
    /// Last, since the memory must go before the device.
    home: Arc<Home>,
}

impl Allocation {
    /// Makes it safe to write on `stream`, or on a stream of our own.
    fn reclaim(&self, stream: Option<DeviceStream>) -> Result<()> {
        let mut users = lock(&self.users);
        if !users.precede(stream) {
            self.home.device.synchronize()?;
            *users = Users::None;
        }
        Ok(())
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // If waiting fails, so has the device, and nothing runs on it any more.
        let _ = self.reclaim(None);
    }
}

type Shelf = Mutex<Vec<Allocation>>;

/// The most buffers that wait for one output. A layer that is compiled once and called at every
/// depth of a network has as many out at a time.
const MOST_SPARE: usize = 128;

/// Where the memory of one output returns when the caller drops it, to serve the next call.
/// Allocating and freeing would each stall the whole device.
#[derive(Default)]
pub(crate) struct DeviceRecycler(Arc<Shelf>);

impl DeviceRecycler {
    /// Memory for `len` bytes, which work on `stream` may write.
    pub fn lease(
        &self,
        home: &Arc<Home>,
        len: usize,
        stream: Option<DeviceStream>,
    ) -> Result<Block> {
        let allocate = |capacity| {
            let (memory, users) = (home.device.allocate(capacity)?, Mutex::new(Users::None));
            Ok(Allocation { memory, capacity, users, home: home.clone() })
        };
        let spare = lock(&self.0).pop();
        let allocation = match spare {
            Some(spare) if (len..=len.saturating_mul(2)).contains(&spare.capacity) => spare,
            Some(spare) => {
                drop(spare);
                allocate(with_headroom(len)).or_else(|_: tenfuse_ir::Error| allocate(len))?
            }
            None => allocate(len)?,
        };
        allocation.reclaim(stream)?;
        let address = allocation.memory.address();
        let keeper = Keeper::Own(Some(allocation), Arc::downgrade(&self.0));
        Ok(Block::new(address, keeper, home))
    }
}

enum Keeper {
    Own(Option<Allocation>, Weak<Shelf>),
    Foreign { _owner: Box<dyn Any + Send + Sync> },
}

/// The memory of a tensor.
pub(crate) struct Block {
    pub address: Address,
    keeper: Keeper,
    /// The streams on which other libraries may write to it, at any time from now on.
    writers: Mutex<Users>,
    home: Arc<Home>,
}

impl Block {
    fn new(address: Address, keeper: Keeper, home: &Arc<Home>) -> Self {
        Self { address, keeper, writers: Mutex::new(Users::None), home: home.clone() }
    }

    /// Makes work on `stream`, or on a stream of our own, follow what other libraries have written.
    /// Their streams may be gone by now, so it is the device that is waited for.
    pub fn catch_up(&self, stream: Option<DeviceStream>) -> Result<()> {
        let is_ordered = lock(&self.writers).precede(stream);
        if is_ordered { Ok(()) } else { self.home.device.synchronize() }
    }

    /// Notes that work on a stream, or on an unknown one, may outlast the tensor.
    pub fn note_user(&self, stream: Option<DeviceStream>) {
        if let Keeper::Own(Some(allocation), _) = &self.keeper {
            lock(&allocation.users).add(stream);
        }
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        if let Keeper::Own(allocation, shelf) = &mut self.keeper
            && let Some(shelf) = shelf.upgrade()
        {
            let mut shelf = lock(&shelf);
            if shelf.len() < MOST_SPARE {
                shelf.extend(allocation.take());
            }
        }
    }
}

/// A row-major array in the memory of some device, which may be the host. Cloning shares the data.
#[derive(Clone)]
pub struct DeviceTensor(Place);

#[derive(Clone)]
enum Place {
    Host(Tensor),
    Device(Remote),
}

/// A tensor that the host cannot read.
#[derive(Clone)]
pub(crate) struct Remote {
    dtype: DType,
    shape: Shape,
    pub block: Arc<Block>,
    /// The stream whose work it must wait for, unless it is ready.
    pub stream: Option<DeviceStream>,
}

impl Remote {
    /// Makes later work on `stream` wait for the elements, or without a stream the host.
    fn prepare_for(&self, stream: Option<DeviceStream>) -> Result<()> {
        self.block.catch_up(stream)?;
        match (self.stream, stream) {
            (Some(own), Some(other)) if own != other => self.block.home.device.order(own, other),
            (Some(_), None) => self.block.home.wait_for(self.stream),
            _ => Ok(()),
        }
    }
}

impl DeviceTensor {
    pub(crate) fn on_device(
        dtype: DType,
        shape: &[usize],
        block: Block,
        stream: Option<DeviceStream>,
    ) -> Self {
        Self(Place::Device(Remote { dtype, shape: shape.into(), block: block.into(), stream }))
    }

    pub(crate) fn remote(&self) -> Option<&Remote> {
        if let Place::Device(remote) = &self.0 { Some(remote) } else { None }
    }

    pub(crate) fn bytes(&self) -> usize {
        self.shape().iter().product::<usize>() * self.dtype().bytes()
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        match &self.0 {
            Place::Host(tensor) => tensor.dtype(),
            Place::Device(remote) => remote.dtype,
        }
    }

    /// The size of each axis.
    pub fn shape(&self) -> &[usize] {
        match &self.0 {
            Place::Host(tensor) => tensor.shape(),
            Place::Device(remote) => &remote.shape,
        }
    }

    /// The element type and shape.
    pub fn ty(&self) -> TensorType {
        TensorType::new(self.dtype(), self.shape().iter().copied())
    }

    /// Where it is: `cpu`, or a name such as `cuda:0`.
    pub fn device(&self) -> &str {
        self.remote().map_or(HOST, |remote| remote.block.home.device.name())
    }

    /// The tensor itself, if it is in the host's memory.
    pub fn as_host(&self) -> Option<&Tensor> {
        if let Place::Host(tensor) = &self.0 { Some(tensor) } else { None }
    }

    /// The elements in the host's memory. If they are elsewhere, this waits for them and copies them.
    pub fn to_host(&self) -> Result<Tensor> {
        match &self.0 {
            Place::Host(tensor) => Ok(tensor.clone()),
            Place::Device(Remote { dtype, shape, block, stream }) => {
                block.catch_up(*stream)?;
                Tensor::from_fill(*dtype, shape, |bytes| {
                    // SAFETY: the block holds a tensor of this type.
                    block
                        .home
                        .with_queue(*stream, |queue| unsafe { queue.read(bytes, block.address) })
                })
            }
        }
    }

    /// The address of the elements, for another library to use on `stream`, whose later work waits
    /// for them. Without a stream the host waits, and any stream may use them.
    ///
    /// The memory is not reused before that work has ended, even if the tensor is dropped earlier.
    /// That work may write to it, so later calls on any other stream first wait for the device.
    pub fn share(&self, stream: Option<DeviceStream>) -> Result<Address> {
        let remote = match &self.0 {
            Place::Host(tensor) => return Ok(tensor.bytes().as_ptr() as Address),
            Place::Device(remote) => remote,
        };
        remote.prepare_for(stream)?;
        remote.block.note_user(stream);
        lock(&remote.block.writers).add(stream);
        Ok(remote.block.address)
    }

    /// Overwrites the elements of a tensor that is not on the host, and waits for that.
    ///
    /// # Safety
    /// The memory must be writable, nothing else may use it meanwhile, and `source` must not lie
    /// partly in it.
    #[doc(hidden)]
    pub unsafe fn copy_from(&self, source: &Self) -> Result<()> {
        let (to, from) = (self.ty(), source.ty());
        ensure!(to == from, Input, "a tensor of {from} does not fit memory for {to}");
        let Some(Remote { block, stream, .. }) = self.remote() else {
            tenfuse_ir::bail!(Input, "a tensor on the host cannot be overwritten");
        };
        let (address, stream) = (block.address, *stream);
        block.catch_up(stream)?;
        if let Some(remote) = source.remote().filter(|_| source.device() == self.device()) {
            remote.prepare_for(stream)?;
            let from = remote.block.address;
            let bytes = if from == address { 0 } else { self.bytes() };
            // SAFETY: both hold tensors of this type.
            return block
                .home
                .with_queue(stream, |queue| unsafe { queue.copy(address, from, bytes) });
        }
        let source = source.to_host()?;
        // SAFETY: likewise.
        block.home.with_queue(stream, |queue| unsafe { queue.write(address, source.bytes()) })
    }
}

impl From<Tensor> for DeviceTensor {
    fn from(tensor: Tensor) -> Self {
        Self(Place::Host(tensor))
    }
}

impl fmt::Debug for DeviceTensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} on {}", self.ty(), self.device())
    }
}

/// The part of a call that stays on the device.
#[derive(Default)]
pub struct Resident<'a> {
    /// The inputs that are in the device's memory, by position. It may be short.
    pub inputs: &'a [Option<&'a DeviceTensor>],
    /// Whether the outputs stay there, in `outputs`.
    pub keeps_outputs: bool,
    /// The stream to run on. The call may then return before its work has ended.
    pub stream: Option<DeviceStream>,
    /// What the call leaves, by position.
    pub outputs: Vec<Option<DeviceTensor>>,
}

impl<'a> Resident<'a> {
    pub(crate) fn input(&self, position: usize) -> Option<&'a DeviceTensor> {
        self.inputs.get(position).copied().flatten()
    }

    pub(crate) fn remotes(&self) -> impl Iterator<Item = &'a Remote> {
        self.inputs.iter().flatten().filter_map(|tensor| tensor.remote())
    }

    /// The stream that the work goes on, unless that is one of our own. Without one of the caller's
    /// choice, it is the first that an input waits for.
    pub(crate) fn working_stream(&self) -> Option<DeviceStream> {
        self.stream.or_else(|| self.remotes().find_map(|remote| remote.stream))
    }
}
