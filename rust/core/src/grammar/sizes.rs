//! Limits on schemas and patterns, checked before llguidance sees them. It recurses once for each level of
//! a schema, through references too, and its work grows as the square of several counts.

use foldhash::{HashMap, HashSet};
use percent_encoding::percent_decode_str;
use serde_json::Value as Json;

use crate::error::{Result, ensure};
use crate::limits::{MAX_GRAMMAR_CHARACTERS, MAX_GRAMMAR_OPERATORS, MAX_UNICODE_CLASSES};

/// For each keyword: the most entries in one place, and in the whole schema.
const MOST_ENTRIES: [(&str, usize, usize); 6] = [
    ("properties", 1 << 10, 1 << 13),
    ("required", 1 << 10, 1 << 13),
    ("patternProperties", 32, 128),
    ("anyOf", 1 << 12, 1 << 13),
    ("oneOf", 1 << 12, 1 << 13),
    ("allOf", 1 << 10, 1 << 13),
];
const REFERENCES: [&str; 3] = ["$ref", "$dynamicRef", "$recursiveRef"];

/// `limit` is a sentence with `{}` for the most.
pub fn at_most(limit: &str, count: usize, most: usize) -> Result<()> {
    ensure!(count <= most, "{}, got {count}", limit.replace("{}", &most.to_string()));
    Ok(())
}

/// The number of groups and repeats, and the number of classes that are named by an escape.
pub fn count_operators(text: &str) -> (usize, usize) {
    let (mut operators, mut classes, mut characters) = (0, 0, text.chars().peekable());
    while let Some(character) = characters.next() {
        match character {
            '\\' => {
                classes +=
                    usize::from(characters.next().is_some_and(|name| "dDsSwWpP".contains(name)))
            }
            '(' => {
                operators += 1;
                characters.next_if_eq(&'?');
            }
            '?' | '*' | '{' => operators += 1,
            _ => {}
        }
    }
    (operators, classes)
}

/// The patterns of one grammar.
#[derive(Default)]
pub struct PatternSizes {
    /// Each `\w` or `\p{L}` is hundreds of ranges.
    unicode_classes: usize,
}

impl PatternSizes {
    pub fn add(&mut self, pattern: &str) -> Result<()> {
        let (characters, (operators, classes)) =
            (pattern.chars().count(), count_operators(pattern));
        at_most("a pattern may hold {} characters", characters, MAX_GRAMMAR_CHARACTERS)?;
        at_most("a pattern may hold {} groups and repeats", operators, MAX_GRAMMAR_OPERATORS)?;
        // To ignore case, every class is expanded.
        let ignores_case = pattern.split("(?").skip(1).any(|group| {
            group.chars().take_while(char::is_ascii_alphabetic).any(|flag| flag == 'i')
        });
        let wide = |class: &&str| !class.is_ascii() || class.contains('\\');
        let folded = pattern.split('[').skip(1).filter(wide).count() * usize::from(ignores_case);
        self.unicode_classes += classes + folded;
        let limit = "a grammar's patterns may hold {} classes such as \\w";
        at_most(limit, self.unicode_classes, MAX_UNICODE_CLASSES)
    }
}

/// The length of the object or array with which `text` begins, and how deep that is nested.
pub fn json_extent(text: &str) -> (usize, usize) {
    let (mut depth, mut deepest, mut is_in_string) = (0usize, 0, false);
    let mut bytes = text.bytes().enumerate();
    while let Some((place, byte)) = bytes.next() {
        match byte {
            b'"' => is_in_string = !is_in_string,
            b'\\' => drop(bytes.next()),
            _ if is_in_string => {}
            b'{' | b'[' => (depth, deepest) = (depth + 1, deepest.max(depth + 1)),
            b'}' | b']' if depth <= 1 => return (place + 1, deepest),
            b'}' | b']' => depth -= 1,
            _ => {}
        }
    }
    (text.len(), deepest)
}

/// Every object and array of a schema. A parent comes before its children.
pub struct Containers<'a> {
    nodes: Vec<&'a Json>,
    children: Vec<Vec<usize>>,
}

impl<'a> Containers<'a> {
    pub fn of(root: &'a Json) -> Self {
        let (mut nodes, mut children) = (vec![root], Vec::new());
        while let Some(&node) = nodes.get(children.len()) {
            let members = node.as_object().into_iter().flat_map(|object| object.values());
            let inner = members.chain(node.as_array().into_iter().flatten());
            let first = nodes.len();
            nodes.extend(inner.filter(|child| child.is_object() || child.is_array()));
            children.push((first..nodes.len()).collect());
        }
        Self { nodes, children }
    }

    pub fn check_counts(&self, sizes: &mut PatternSizes) -> Result<()> {
        for (keyword, most, most_in_all) in MOST_ENTRIES {
            let length = |entries: &Json| {
                entries.as_array().map(Vec::len).or(entries.as_object().map(|map| map.len()))
            };
            let counts = self.nodes.iter().filter_map(|node| length(node.get(keyword)?));
            let limit = format!("a schema's {keyword} may hold {{}} entries");
            at_most(&limit, counts.clone().max().unwrap_or(0), most)?;
            let limit = format!("a schema may hold {{}} {keyword} in all");
            at_most(&limit, counts.sum(), most_in_all)?;
        }
        let named = ["pattern", "whitespace_pattern", "item_separator", "key_separator"];
        self.nodes.iter().try_for_each(|node| {
            let keyed = node.get("patternProperties").and_then(Json::as_object);
            let keys = keyed.into_iter().flat_map(|map| map.keys()).map(String::as_str);
            texts(node, &named).chain(keys).try_for_each(|pattern| sizes.add(pattern))
        })
    }

    /// Every key through which some reference leads.
    pub fn pointer_steps(&self) -> HashSet<String> {
        let references = self.nodes.iter().flat_map(|node| texts(node, &REFERENCES));
        let key = |step| {
            percent_decode_str(step).decode_utf8_lossy().replace("~1", "/").replace("~0", "~")
        };
        references.flat_map(|reference| reference.split('/')).map(key).collect()
    }

    /// A bound on the longest way down that enters no reference's target twice.
    ///
    /// It is exact where nothing is recursive. Among the targets that lead into a cycle such a way might
    /// enter every one, so their heights add up.
    pub fn depth(&self) -> usize {
        let Self { nodes, children } = self;
        let mut versions = nodes.iter().flat_map(|node| texts(node, &["$schema"]));
        let is_draft_4 = versions.any(|version| version.contains("draft-04"));
        let id_names = &["$id", "id"][..1 + usize::from(is_draft_4)];
        // A pointer is relative to the nearest id, which only llguidance resolves.
        let has_ids = nodes[1..].iter().any(|node| texts(node, id_names).next().is_some());
        let places: HashMap<*const Json, usize> =
            nodes.iter().enumerate().map(|(place, &node)| (node as _, place)).collect();

        let (mut heights, mut below) = (vec![0; nodes.len()], children.clone());
        let (mut targets, mut unknown) = (HashSet::from_iter([0]), Vec::new());
        for (place, node) in nodes.iter().enumerate().rev() {
            heights[place] =
                1 + children[place].iter().map(|&child| heights[child]).max().unwrap_or(0);
            for reference in texts(node, &REFERENCES) {
                match resolve(nodes[0], reference).filter(|_| !has_ids) {
                    Some(target) => {
                        let target = places.get(&(target as _)).copied();
                        targets.extend(target);
                        below[place].extend(target);
                    }
                    // An anchor or an address could name any node.
                    None => {
                        unknown.push(reference);
                        below[place].push(place);
                    }
                }
            }
        }
        let depths = longest_paths(&below);
        let in_cycles = targets.iter().filter(|&&target| depths[target].is_none());
        let in_cycles: usize = in_cycles.map(|&target| heights[target]).sum();
        let anywhere = if has_ids { unknown.len() } else { HashSet::from_iter(unknown).len() };
        depths.iter().flatten().max().unwrap_or(&0) + in_cycles + anywhere * heights[0]
    }
}

fn texts<'a>(node: &'a Json, keywords: &'a [&str]) -> impl Iterator<Item = &'a str> {
    keywords.iter().filter_map(|keyword| node.get(keyword)?.as_str())
}

/// What a reference names, if it is a JSON pointer into `root`.
pub fn resolve<'a>(root: &'a Json, reference: &str) -> Option<&'a Json> {
    root.pointer(&percent_decode_str(reference.strip_prefix('#')?).decode_utf8().ok()?)
}

/// For each node of a graph, the number of nodes on the longest path from it, unless it leads into a cycle.
pub fn longest_paths(edges: &[Vec<usize>]) -> Vec<Option<usize>> {
    let mut sources = vec![Vec::new(); edges.len()];
    for (source, targets) in edges.iter().enumerate() {
        targets.iter().for_each(|&target| sources[target].push(source));
    }
    let mut waiting: Vec<_> = edges.iter().map(Vec::len).collect();
    let mut ready: Vec<_> = (0..edges.len()).filter(|&node| waiting[node] == 0).collect();
    let mut lengths = vec![None; edges.len()];
    while let Some(node) = ready.pop() {
        let longest = edges[node].iter().filter_map(|&target| lengths[target]).max();
        lengths[node] = Some(1 + longest.unwrap_or(0));
        for &source in &sources[node] {
            waiting[source] -= 1;
            ready.extend((waiting[source] == 0).then_some(source));
        }
    }
    lengths
}
