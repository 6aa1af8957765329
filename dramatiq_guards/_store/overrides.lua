-- What operators have imposed on keys. It beats the limits that workers send, so it holds for all of them at once.
--
-- A scope is a limiter or an actor, and stands for all its keys. The sorted set `paused_scopes` says until when
-- each is paused. The hash `overrides` has a record for a key or a scope:
--   value, original  the new and the replaced limit, as text
--   ends             when it ends by itself. The sorted set `override_ends` has the same
--   limit            for a lock: how many holders
--   changes          for a quota: each gives a `count`, and perhaps a `period` and `margin`, to the rules that have
--                    its `id`, or else its `old_period`, on the keys that match its `start` and `open_ended`
local request = require('request')

local now, prefix = request.now, request.prefix
local overrides = {
  RECORDS = prefix .. 'overrides',
  ENDS = prefix .. 'override_ends',
  PAUSED_SCOPES = prefix .. 'paused_scopes',
}
local NOTHING = {}
local by_key, by_name, pauses = {}, {}, {}

-- An actor's name has a backslash before each colon or tilde of its own.
function overrides.scope_of(key)
  local masked = string.gsub(key, '\\.', '__')
  local scope = string.match(masked, '^rate:[^:~]+') or string.match(masked, '^%a+:@[^:~]+')
  return scope and string.sub(key, 1, #scope) or key
end

local function lasts_beyond(record, at)
  return (record.ends or request.NEVER) > (at or now)
end

-- A script may meet many keys of one scope.
local function record_of(name)
  if by_name[name] == nil then
    local stored = redis.call('HGET', overrides.RECORDS, name)
    by_name[name] = stored and cjson.decode(stored)
  end
  return by_name[name]
end

local function read(key)
  local scope, found = overrides.scope_of(key), {}
  if pauses[scope] == nil then pauses[scope] = redis.call('ZSCORE', overrides.PAUSED_SCOPES, scope) end
  found.paused = tonumber(pauses[scope])
  for _, name in ipairs({key, scope ~= key and scope or nil}) do
    local record = record_of(name)
    if record and lasts_beyond(record) then
      found[#found + 1], record.key = record, name
      found.ends = math.min(found.ends or request.NEVER, record.ends or request.NEVER)
    end
  end
  return found
end

-- The records in force on a key, its own before its scope's. Beside them are `ends`, when the first of them does,
-- and `paused`, until when its scope is.
function overrides.on(key)
  if not request.has_overrides() then return NOTHING end
  by_key[key] = by_key[key] or read(key)
  return by_key[key]
end

-- The rule as it is in force. Here and below, `at` asks about a later time than now.
function overrides.rule(key, rule, at)
  local in_force = overrides.on(key)
  return in_force[1] and require('overridden').rule(in_force, key, rule, at or now) or rule
end

function overrides.limit(key, limit, at)
  for _, record in ipairs(overrides.on(key)) do
    if lasts_beyond(record, at) then return record.limit or limit end
  end
  return limit
end

return overrides
