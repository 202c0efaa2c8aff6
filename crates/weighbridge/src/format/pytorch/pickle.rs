//! Parsing a pickle into a graph of inert objects.
//!
//! Nothing is imported and nothing is called: a call becomes a node that records its callable and
//! arguments. Objects lie in one list and refer to each other by position, so the memo shares
//! rather than copies, cycles are harmless, and nothing here recurses. Opcodes are named as in
//! Python's `pickletools`.

use std::collections::HashMap;

use crate::error::{Error, ErrorKind, Result};
use crate::io::{Reader, Source};
use crate::model::limits::{self, Limit};

const LONGEST_LINE: usize = 4096;
const NEWEST_PROTOCOL: u8 = 5;

/// A small value, or a reference to an [`Object`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Item {
    None,
    Bool(bool),
    Int(i64),
    Float(f64),
    /// Bytes, or an integer beyond 64 bits. Neither is ever needed.
    Other,
    Object(usize),
}

#[derive(Debug, PartialEq)]
pub(super) enum Kind {
    Text(Box<str>),
    /// `module.name`.
    Global(Box<str>),
    /// A tuple, a list or a set.
    Sequence,
    Dict,
    Call {
        callable: Item,
        arguments: Item,
    },
    /// A reference to something outside the pickle: for PyTorch, a storage.
    Persistent(Item),
}

pub(super) struct Object {
    pub(super) kind: Kind,
    /// What was added to it: elements, or keys and values in turn.
    pub(super) items: Vec<Item>,
    /// The state that the pickle sets after making it.
    pub(super) state: Option<Item>,
}

pub(super) struct Pickle {
    pub(super) objects: Vec<Object>,
    pub(super) root: Item,
}

impl Pickle {
    /// Reads one pickle, and leaves `reader` just after it. `file` is what holds the pickle,
    /// perhaps compressed.
    pub(super) fn read(reader: &mut Reader, file: &Source) -> Result<Self> {
        Self::read_within(reader, limits::PICKLE_MEMORY.for_file(file))
    }

    /// The same, under another `limit` on the memory that its objects take.
    pub(super) fn read_within(reader: &mut Reader, limit: Limit) -> Result<Self> {
        let mut machine = Machine {
            objects: Vec::new(),
            stack: Vec::new(),
            marks: Vec::new(),
            memo: HashMap::new(),
            memory: 0,
            limit,
        };
        loop {
            match reader.array()? {
                [b'.'] => return Ok(Self { root: machine.pop()?, objects: machine.objects }),
                [opcode] => machine.step(opcode, reader)?,
            }
        }
    }

    pub(super) fn object(&self, item: Item) -> Option<&Object> {
        if let Item::Object(index) = item { self.objects.get(index) } else { None }
    }

    pub(super) fn text(&self, item: Item) -> Option<&str> {
        if let Kind::Text(text) = &self.object(item)?.kind { Some(text) } else { None }
    }

    pub(super) fn global(&self, item: Item) -> Option<&str> {
        let item = match self.object(item)?.kind {
            // Older files store a module's class together with its source text.
            Kind::Persistent(id) => match *self.sequence(id)? {
                [tag, class, ..] if self.text(tag) == Some("module") => class,
                _ => return None,
            },
            _ => item,
        };
        if let Kind::Global(name) = &self.object(item)?.kind { Some(name) } else { None }
    }

    pub(super) fn sequence(&self, item: Item) -> Option<&[Item]> {
        self.object(item).filter(|object| object.kind == Kind::Sequence).map(|o| &o.items[..])
    }

    /// The callable's name and the arguments, if `object` is a call of the usual form.
    pub(super) fn call(&self, object: &Object) -> Option<(&str, &[Item])> {
        let Kind::Call { callable, arguments } = object.kind else { return None };
        Some((self.global(callable)?, self.sequence(arguments)?))
    }
}

fn fault(message: impl Into<String>) -> Error {
    Error::malformed("pickle.syntax", message)
}

struct Machine {
    objects: Vec<Object>,
    stack: Vec<Item>,
    /// The heights of the stack at which marks were set.
    marks: Vec<usize>,
    memo: HashMap<u64, Item>,
    memory: u64,
    limit: Limit,
}

impl Machine {
    fn step(&mut self, opcode: u8, reader: &mut Reader) -> Result<()> {
        // Every opcode costs something, which bounds time as well.
        self.charge(size_of::<Item>() as u64)?;
        let item = match opcode {
            b'N' => Item::None,
            0x88 | 0x89 => Item::Bool(opcode == 0x88), // NEWTRUE, NEWFALSE
            b'K' | b'M' => Item::Int(unsigned(reader, if opcode == b'K' { 1 } else { 2 })? as i64),
            b'J' => Item::Int(i32::from_le_bytes(reader.array()?).into()),
            b'G' => Item::Float(f64::from_be_bytes(reader.array()?)),
            0x8a => long(self.counted(reader, 1)?),
            0x8b => long(self.counted(reader, 4)?),
            b'I' | b'L' | b'F' => number(opcode, &self.line(reader)?),
            // Text, and Python 2's strings.
            0x8c | b'U' | b'X' | b'T' | 0x8d => {
                let width = length_width(opcode);
                let text = String::from_utf8_lossy(self.counted(reader, width)?).into();
                self.make(Kind::Text(text), Vec::new())?
            }
            // Bytes.
            b'C' | b'B' | 0x8e | 0x96 => {
                let len = unsigned(reader, length_width(opcode))?;
                reader.skip(len).map(|()| Item::Other)?
            }
            b'c' => self.named_global(reader)?,
            0x93 => self.stack_global()?,
            b')' | b']' | 0x8f => self.make(Kind::Sequence, Vec::new())?,
            b'}' => self.make(Kind::Dict, Vec::new())?,
            0x85..=0x87 => {
                let items = self.pop_many(usize::from(opcode - 0x84))?;
                self.make(Kind::Sequence, items)?
            }
            b't' | b'l' | 0x91 | b'd' => {
                let items = self.pop_marked(opcode == b'd')?;
                self.make(if opcode == b'd' { Kind::Dict } else { Kind::Sequence }, items)?
            }
            b'R' | 0x81 | 0x92 | b'i' | b'o' => self.call(opcode, reader)?,
            b'Q' => {
                let id = self.pop()?;
                self.make(Kind::Persistent(id), Vec::new())?
            }
            b'2' => *self.top()?, // DUP
            b'h' | b'j' => {
                let key = unsigned(reader, if opcode == b'h' { 1 } else { 4 })?;
                *self
                    .memo
                    .get(&key)
                    .ok_or_else(|| fault("the pickle recalls what it never kept"))?
            }
            _ => return self.step_in_place(opcode, reader),
        };
        self.stack.push(item);
        Ok(())
    }

    /// The opcodes that push nothing.
    fn step_in_place(&mut self, opcode: u8, reader: &mut Reader) -> Result<()> {
        match opcode {
            0x80 => match reader.array()? {
                [..=NEWEST_PROTOCOL] => {}
                [protocol] => {
                    let message = format!("pickle protocol {protocol} is unknown");
                    return Err(
                        Error::new(ErrorKind::UnknownVersion, message).with_rule("pickle.protocol")
                    );
                }
            },
            0x95 => reader.skip(8)?, // FRAME
            b'(' => self.marks.push(self.stack.len()),
            b'0' if self.marks.last() != Some(&self.stack.len()) => _ = self.pop()?,
            b'0' | b'1' => _ = self.pop_marked(false)?, // POP, POP_MARK
            b'q' | b'r' | 0x94 => {
                let key = match opcode {
                    0x94 => self.memo.len() as u64, // MEMOIZE
                    _ => unsigned(reader, if opcode == b'q' { 1 } else { 4 })?,
                };
                self.charge(32)?;
                let item = *self.top()?;
                self.memo.insert(key, item);
            }
            b'a' | b's' | b'e' | b'u' | 0x90 => {
                let is_pairs = matches!(opcode, b's' | b'u');
                let items = match opcode {
                    b'a' | b's' => self.pop_many(1 + usize::from(is_pairs))?, // APPEND, SETITEM
                    _ => self.pop_marked(is_pairs)?,
                };
                let target = self.top_object()?;
                match (&target.kind, is_pairs) {
                    (Kind::Call { .. }, _) | (Kind::Dict, true) | (Kind::Sequence, false) => {}
                    _ => return Err(fault("the pickle adds items to what cannot hold them")),
                }
                target.items.extend(items);
            }
            b'b' => {
                let state = self.pop()?;
                self.top_object()?.state = Some(state);
            }
            _ => {
                let offset = reader.position() - 1;
                let message =
                    format!("byte {offset}, {opcode:#04x}, is no opcode that PyTorch writes");
                return Err(Error::malformed("pickle.opcode", message));
            }
        }
        Ok(())
    }

    fn call(&mut self, opcode: u8, reader: &mut Reader) -> Result<Item> {
        let (callable, arguments) = match opcode {
            b'R' | 0x81 => self.pop_many(2).map(|items| (items[0], items[1]))?, // REDUCE, NEWOBJ
            // NEWOBJ_EX, INST and OBJ make nothing that we know, so their arguments are dropped.
            0x92 => (self.pop_many(3)?[0], Item::Other),
            b'i' => self
                .pop_marked(false)
                .and_then(|_| Ok((self.named_global(reader)?, Item::Other)))?,
            _ => (self.pop_marked(false)?.first().copied().unwrap_or(Item::None), Item::Other),
        };
        self.make(Kind::Call { callable, arguments }, Vec::new())
    }

    fn named_global(&mut self, reader: &mut Reader) -> Result<Item> {
        let name = format!("{}.{}", self.line(reader)?, self.line(reader)?);
        self.make(Kind::Global(name.into()), Vec::new())
    }

    fn stack_global(&mut self) -> Result<Item> {
        let items = self.pop_many(2)?;
        let words = items.iter().map(|item| match item {
            Item::Object(index) => match &self.objects[*index].kind {
                Kind::Text(text) if text.len() <= LONGEST_LINE => Some(&**text),
                _ => None,
            },
            _ => None,
        });
        let words: Option<Vec<_>> = words.collect();
        let name = words.ok_or_else(|| fault("the pickle names a global by no name"))?.join(".");
        self.charge(name.len() as u64)?;
        self.make(Kind::Global(name.into()), Vec::new())
    }

    fn charge(&mut self, bytes: u64) -> Result<()> {
        self.memory = self.memory.saturating_add(bytes);
        self.limit.check(self.memory)
    }

    fn make(&mut self, kind: Kind, items: Vec<Item>) -> Result<Item> {
        self.charge(size_of::<Object>() as u64)?;
        self.objects.push(Object { kind, items, state: None });
        Ok(Item::Object(self.objects.len() - 1))
    }

    /// Bytes that follow their own length.
    fn counted<'a>(&mut self, reader: &'a mut Reader, width: u64) -> Result<&'a [u8]> {
        let len = unsigned(reader, width)?;
        if len <= reader.remaining() {
            // Once as read and once as kept, where a stray byte takes three.
            self.charge(len.saturating_mul(4))?;
        }
        reader.take(len)
    }

    fn line(&mut self, reader: &mut Reader) -> Result<String> {
        let mut line = Vec::new();
        while line.len() <= LONGEST_LINE {
            self.charge(1)?;
            match reader.array()? {
                [b'\n'] => return Ok(String::from_utf8_lossy(&line).into()),
                [byte] => line.push(byte),
            }
        }
        Err(fault("a line of the pickle does not end"))
    }

    /// The stack above the last mark.
    fn reachable(&self) -> &[Item] {
        &self.stack[self.marks.last().copied().unwrap_or(0)..]
    }

    fn top(&self) -> Result<&Item> {
        self.reachable().last().ok_or_else(underflow)
    }

    fn top_object(&mut self) -> Result<&mut Object> {
        match *self.top()? {
            Item::Object(index) => Ok(&mut self.objects[index]),
            _ => Err(fault("the pickle changes a plain value")),
        }
    }

    fn pop(&mut self) -> Result<Item> {
        Ok(self.pop_many(1)?[0])
    }

    fn pop_many(&mut self, count: usize) -> Result<Vec<Item>> {
        (self.reachable().len() >= count).then_some(()).ok_or_else(underflow)?;
        Ok(self.stack.drain(self.stack.len() - count..).collect())
    }

    fn pop_marked(&mut self, is_pairs: bool) -> Result<Vec<Item>> {
        let mark = self.marks.pop().ok_or_else(underflow)?;
        if is_pairs && (self.stack.len() - mark) % 2 == 1 {
            return Err(fault("the pickle has a key without a value"));
        }
        Ok(self.stack.drain(mark..).collect())
    }
}

fn underflow() -> Error {
    fault("the pickle takes more from its stack than is there")
}

/// How many bytes state the length of an opcode's text or bytes.
fn length_width(opcode: u8) -> u64 {
    match opcode {
        0x8c | b'U' | b'C' => 1,
        b'X' | b'T' | b'B' => 4,
        _ => 8,
    }
}

fn unsigned(reader: &mut Reader, width: u64) -> Result<u64> {
    Ok(reader.take(width)?.iter().rev().fold(0, |value, &byte| value << 8 | u64::from(byte)))
}

/// A little-endian two's complement integer of any length.
fn long(bytes: &[u8]) -> Item {
    let sign = if bytes.last().is_some_and(|&last| last >= 0x80) { -1 } else { 0 };
    match bytes.len() {
        ..=8 => Item::Int(bytes.iter().rev().fold(sign, |value, &b| value << 8 | i64::from(b))),
        _ => Item::Other,
    }
}

/// A number in the text forms of the first protocols.
fn number(opcode: u8, line: &str) -> Item {
    match (opcode, line) {
        (b'I', "00" | "01") => Item::Bool(line == "01"),
        (b'F', _) => line.parse().map_or(Item::Other, Item::Float),
        _ => line.trim_end_matches('L').parse().map_or(Item::Other, Item::Int),
    }
}
