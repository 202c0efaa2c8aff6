//! Hurray's bytes, put together from the specification without the library's writer.

#[derive(Clone, Default)]
pub struct Raw {
    pub type_tag: u8,
    pub layout_tag: u8,
    pub shape: Vec<u64>,
    pub offset: u64,
    pub payload: Vec<u8>,
    pub buffers: Vec<Vec<u8>>,
    pub flags: u32,
    pub sections: Vec<u8>,
}

pub const F16: u8 = 0x01;
pub const F32: u8 = 0x03;
pub const I8: u8 = 0x10;
pub const U8: u8 = 0x11;
pub const I32: u8 = 0x14;
pub const NO_BUFFER: u32 = u32::MAX;

pub fn bytes<T: bytemuck::Pod>(numbers: &[T]) -> Vec<u8> {
    bytemuck::cast_slice(numbers).to_vec()
}

/// Codes of `bits` bits, from the lowest bit of the first byte up.
pub fn packed(codes: &[u8], bits: usize) -> Vec<u8> {
    let mut bytes = vec![0; (codes.len() * bits).div_ceil(8)];
    for bit in 0..codes.len() * bits {
        bytes[bit / 8] |= (codes[bit / bits] >> (bit % bits) & 1) << (bit % 8);
    }
    bytes
}

impl Raw {
    pub fn dense(type_tag: u8, shape: &[u64], data: Vec<u8>) -> Self {
        Self {
            type_tag,
            layout_tag: 1,
            shape: shape.into(),
            buffers: vec![data],
            ..Self::default()
        }
    }

    pub fn head(type_tag: u8, shape: &[u64], rule: u8, operation: u8, members: u32) -> Self {
        let head = Self { type_tag, shape: shape.into(), ..Self::default() };
        head.laid_out(0x0b, [vec![rule, operation, 0, 0], bytes(&[members])].concat(), [])
    }

    pub fn laid_out<const N: usize>(
        mut self,
        tag: u8,
        payload: Vec<u8>,
        more: [Vec<u8>; N],
    ) -> Self {
        (self.layout_tag, self.payload) = (tag, payload);
        self.buffers.extend(more);
        self
    }

    /// Sections must be added in their stored order.
    pub fn section(mut self, flag: u32, section: Vec<u8>) -> Self {
        self.flags |= flag;
        self.sections.extend(section);
        self
    }

    pub fn quantized(mut self, scheme: u8, flags: u8, fields: &[u32], more: Vec<Vec<u8>>) -> Self {
        self.buffers.extend(more);
        let len = bytes(&[4 + 4 * fields.len() as u32]);
        self.section(1, [len, vec![scheme, 1, flags, 0], bytes(fields)].concat())
    }

    pub fn shard(self, parent: &[u64], origin: &[u64]) -> Self {
        self.section(2, [bytes(parent), bytes(origin)].concat())
    }

    pub fn role(self, is_base: bool) -> Self {
        self.section(16, bytes(&[u64::from(is_base), 0]))
    }

    pub fn descriptor(&self) -> Vec<u8> {
        let handles = self.buffers.iter().flat_map(|buffer| bytes(&[buffer.len() as u64, 64]));
        let rest = [
            bytes(&[self.flags]),
            vec![self.type_tag, self.layout_tag],
            bytes(&[self.shape.len() as u32]),
            bytes(&self.shape),
            bytes(&[self.offset]),
            self.payload.clone(),
            vec![self.buffers.len() as u8],
            handles.collect(),
            self.sections.clone(),
        ]
        .concat();
        [b"HRRY\x01\x00".to_vec(), bytes(&[rest.len() as u32 + 10]), rest].concat()
    }
}

pub fn stream(tensors: &[Raw]) -> Vec<u8> {
    tensors.iter().flat_map(|raw| [raw.descriptor(), raw.buffers.concat()].concat()).collect()
}

/// A file without a CRC, so that its index can be edited. The tensors are called `NAME`, `NAME.1`
/// and so on.
pub fn file(name: &str, tensors: &[Raw], keys: &[u8]) -> Vec<u8> {
    let pad = |file: &mut Vec<u8>, to: usize| {
        file.resize(file.len().next_multiple_of(to), 0);
        file.len() as u64
    };
    let flags = u32::from(!keys.is_empty());
    let mut file =
        [b"HRRYFILE\x01\0\0\0".to_vec(), bytes(&[flags, 4096]), bytes(&[64, u64::MAX])].concat();
    let mut index = bytes(&[tensors.len() as u64]);
    pad(&mut file, 64);
    for (number, raw) in tensors.iter().enumerate() {
        let name = if number == 0 { name.into() } else { format!("{name}.{number}") };
        let (start, descriptor) = (pad(&mut file, 8), raw.descriptor());
        file.extend(&descriptor);
        let data = pad(&mut file, if raw.buffers.is_empty() { 8 } else { 4096 });
        for buffer in &raw.buffers {
            pad(&mut file, 4096);
            file.extend(buffer);
        }
        index.extend([bytes(&[name.len() as u16]), name.into_bytes(), bytes(&[start])].concat());
        index.extend(bytes(&[descriptor.len() as u32]));
        index.extend([bytes(&[data, file.len() as u64 - data]), vec![0; 4]].concat());
    }
    let keys_start = if keys.is_empty() { 0 } else { pad(&mut file, 8) };
    file.extend(keys);
    let places = bytes(&[pad(&mut file, 8), index.len() as u64, keys_start]);
    [file, index, places, bytes(&[keys.len() as u32, 0, 0]), b"HRRY".to_vec()].concat()
}
