-- Paging through names. A request gives a `cursor`, and may narrow the search with:
--   start  how the names start
--   part   ASCII text that comes later in them, in any letter case
local request = require('request')

local input = request.input
local scanning = {}

local function escaped(text)
  return (string.gsub(text, '[%*%?%[%]\\]', '\\%0'))
end

local function in_either_case(letter)
  return '[' .. string.lower(letter) .. string.upper(letter) .. ']'
end

local function pattern_after(prefix)
  local part = input.part and string.gsub(escaped(input.part), '%a', in_either_case) .. '*' or ''
  return escaped(prefix .. (input.start or '')) .. '*' .. part
end

-- Redis's answer to HSCAN or ZRANGE WITHSCORES, as pairs of a name and a number.
function scanning.paired(flat)
  local entries = {}
  for index = 1, #flat, 2 do entries[#entries + 1] = {flat[index], tonumber(flat[index + 1])} end
  return entries
end

-- One page of a hash (HSCAN) or a sorted set (ZSCAN). Returns the next cursor, and the pairs.
function scanning.entries(command, name)
  local page = redis.call(command, name, input.cursor, 'MATCH', pattern_after(''), 'COUNT', 500)
  return tostring(page[1]), scanning.paired(page[2])
end

-- One page of the database's keys that have this prefix. Returns the next cursor, and the names without the prefix.
function scanning.names_after(prefix, count)
  local page, names = redis.call('SCAN', input.cursor, 'MATCH', pattern_after(prefix), 'COUNT', count), {}
  for index, name in ipairs(page[2]) do names[index] = string.sub(name, #prefix + 1) end
  return tostring(page[1]), names
end

return scanning
