-- What operators read: keys, by the arithmetic that workers use, and waiters. It saves nothing, so it also works on a
-- full Redis. One JSON text is also far cheaper for Python to parse than many small replies.
-- Input:  any of these
--   command  one whose reply is long
--   keys     with idle_too, and most_lanes and most_starts: how much of each line and of each window to read
--   names    waiters' names. With `salvaged`, of those that steer.lua has salvaged
--   twins    a waiter's name, which also stands for its twins
--   lanes    lanes' names
--   pools    whether to tell of all addresses
-- Reply:  see _Reading in operator.py
local request = require('request')

local now, input, prefix = request.now, request.input, request.line_prefix
if input.command then return cjson.encode(redis.call(unpack(input.command))) end

-- Keeps a script short. The caller asks again for the keys that are left.
local MOST_FRONTS = 100
local names, answer = input.names or {}, {places = {}}
local claims, overrides, ranks, rate

-- The oldest entries of a rolling window.
local function starts_of(key, rule)
  local starts = {}
  require('window_log').walk(key, rule, function(time, amount)
    if time + rule.period + rule.margin > now then starts[#starts + 1] = {time, amount} end
    return #starts >= input.most_starts
  end)
  return starts
end

-- What is used under a rule. A counter has the fields of its last rule, so it can stand for that rule.
local function quota_of(key, rule, counter, with_starts)
  local algorithm = rate.algorithm_of(counter)
  return {
    id = string.match(rule.id, '^[^/]*'), used = algorithm.used(key, rule, counter),
    count = rule.count, period = rule.period, burst = counter.burst, time = counter.time, latest = counter.amount,
    starts = with_starts and counter.logged and starts_of(key, rule) or nil,
    resets_in = counter.resets and algorithm.next_reset(counter) - now,
    original = (rule.count ~= counter.count or rule.period ~= counter.period)
      and {counter.count, counter.period} or nil,
  }
end

local function add_quotas(row, state, with_starts)
  local key, is_overridden = row.key, with_starts and overrides.on(row.key)[1]
  row.quotas, row.code_quotas = {}, is_overridden and {} or nil
  for id, counter in pairs(state.counters or {}) do
    if counter.ends > now and not (string.find(key, '^circuit:') and id == require('circuit_counts').RUNS) then
      counter.id = id
      local is_plain = not overrides.on(key)[1] and not string.find(id, '/')
      local rule = is_plain and counter or require('overridden').rule_of(key, id, counter)
      if rule then table.insert(row.quotas, quota_of(key, overrides.rule(key, rule), counter, with_starts)) end
      if is_overridden and not string.find(id, '/') then
        table.insert(row.code_quotas, quota_of(key, counter, counter, with_starts))
      end
    end
  end
  row.observed = state.observed and require('observed').of(key)
end

-- The first items of a ranking (see rankings.lua), and how many each stands for if there are more.
local function items(name, most)
  local SEAT_LENGTH = ranks.PRIORITY + ranks.TENANT + ranks.TICKET
  local members, found = redis.call('ZRANGE', name, '0', '3'), {}
  -- Most lines have one item.
  if #members == 3 then return {string.sub(members[3], string.find(members[3], '\n') + SEAT_LENGTH + 1)}, 1 end
  local count = redis.call('ZCARD', name)
  for address in pairs(require('lines').firsts(name, '')) do
    count = count - 2 * redis.call('ZLEXCOUNT', name, '[' .. address .. '\t', '(' .. address .. '\n')
    members = redis.call('ZRANGEBYLEX', name, '[' .. address .. '\n', '(' .. address .. '\v', 'LIMIT', '0', 2 * most)
    for _, member in ipairs(members) do
      local is_pointer = string.byte(member, #address + ranks.PRIORITY + ranks.TENANT + 2) == string.byte('!')
      if not is_pointer then found[#found + 1] = string.sub(member, #address + SEAT_LENGTH + 2) end
    end
  end
  return found, count / math.max(#found, 1)
end

-- The first waiters of some lanes in the key's line, and some that wait alone. Each comes with the size of its lane,
-- and with how many lanes it stands for.
local function fronts_of(key)
  local fronts, standing, per_item = {}, items(prefix .. 'line:' .. key, input.most_lanes)
  for _, marked_name in ipairs(standing) do
    local name = string.sub(marked_name, 2)
    if string.sub(marked_name, 1, 1) == 'w' then
      fronts[#fronts + 1] = {name, 1, per_item}
    else
      local lanes, per_lane = items(prefix .. 'group:' .. name, math.ceil(input.most_lanes / #standing))
      for _, lane in ipairs(lanes) do
        local members = prefix .. 'lane:' .. lane
        local size = #standing * #lanes * per_item * per_lane > 1 and redis.call('ZCARD', members) or 0
        fronts[#fronts + 1] = {redis.call('ZRANGE', members, '0', '0')[1] or '', size, per_item * per_lane}
      end
    end
  end
  if string.find(key, '^rate:') then return fronts end
  local member = redis.call('ZRANGE', prefix .. 'order:' .. key, '0', '0')[1]
  if member and not fronts[1] then
    fronts[1] = {string.sub(string.match(member, '\t(.*)$'), ranks.PRIORITY + ranks.TICKET + 1), 1, 1}
  end
  return fronts
end

local function describe(key, state, waiting)
  local row = {key = key, now = now, waiting = waiting, damaged = state.damaged}
  add_quotas(row, state, input.most_starts > 0 and (waiting > 0 or input.idle_too))
  row.fronts = waiting > 0 and input.most_lanes > 0 and fronts_of(key) or nil
  for _, front in ipairs(row.fronts or {}) do names[#names + 1] = front[1] end
  row.last_tenant, row.original_limit, row.hold_time = state.tenant, state.limit, state.hold_time
  if not string.find(key, '^rate:') then
    row.limit, row.holders = overrides.limit(key, state.limit), require('holders').count(state)
  end
  for _, lease in pairs(state.holders or {}) do
    row.leases = row.leases or {}
    if require('leases').end_of(lease) > now then row.leases[#row.leases + 1] = lease end
  end
  local imposed, paused_until = overrides.on(key), claims.paused_until(key)
  local first = imposed[1]
  -- Only a forecast needs all of them.
  row.overrides = first and input.most_starts > 0 and {first, imposed[2]}
    or first and {{key = first.key, value = first.value, original = first.original, ends = first.ends}}
  if paused_until > now then
    row.paused_until, row.paused_by = paused_until, paused_until == imposed.paused and overrides.scope_of(key) or key
  end
  if string.find(key, '^circuit:') then
    local counts = require('circuit_counts')
    row.runs, row.restart_limit = counts.counted(key, counts.RUNS), require('circuit').restart_limit(state)
    row.open_until, row.doubtful, row.opening = state.open_until, state.doubtful, state.open_until and state.opening
  end
  return row
end

if input.keys then
  claims, overrides, ranks, rate = require('claims'), require('overrides'), require('ranks'), require('rate')
  -- Waiters of formats 1 and 2 have totals of their own until they have been migrated.
  local old_counts = redis.call('HMGET', request.shared_prefix .. 'counts', unpack(input.keys))
  local rows, counts = {}, redis.call('ZMSCORE', prefix .. 'counts', unpack(input.keys))
  for index, key in ipairs(input.keys) do
    local state = require('states').of(key)
    local waiting = (tonumber(counts[index]) or 0) + (tonumber(old_counts[index]) or 0)
    local is_active = waiting > 0 or next(state) or (overrides.on(key)[1] or {}).key == key
    if input.idle_too or is_active then rows[#rows + 1] = describe(key, state, waiting) end
    answer.states, answer.keys_read = rows, index
    if #names >= MOST_FRONTS then break end
  end
end

local function add_place(lane_name)
  local records = require('records')
  local lane = records.lanes.get(lane_name)
  local group = lane and lane.group and records.groups.get(lane.group)
  answer.places[lane_name] = group and group.at
end

for _, lane in ipairs(input.lanes or {}) do add_place(lane) end

if input.twins then
  names = redis.call('ZRANGEBYLEX', prefix .. 'twins', '[' .. input.twins, '(' .. input.twins .. '\127')
  table.insert(names, 1, input.twins)
  for _, name in ipairs(names) do
    local waiter = require('records').waiters.get(name)
    local needs = waiter and not waiter.state and require('records').needs_of(waiter)
    if needs then add_place(needs.lane) end
  end
end

-- As in pools.lua: when each address's workers last reported, and its first timer.
if input.pools then
  local size = redis.call('HLEN', prefix .. 'waiters')
  answer.pools = {now = now, lease = request.lease, waiters = size, served = {}, due = {}}
  for _, address in ipairs(redis.call('HKEYS', prefix .. 'addresses')) do
    local first = redis.call('ZRANGE', prefix .. 'due:' .. address, '0', '0', 'WITHSCORES')
    answer.pools.served[address] = tonumber(redis.call('HGET', prefix .. 'served', address) or 0)
    answer.pools.due[address] = tonumber(first[2] or request.NEVER)
  end
end

-- Records are passed on as they are stored, with null for one that has gone.
local function stored(hash, fields)
  local texts = {}
  for first = 1, #fields, 1000 do
    local name = prefix .. (input.salvaged and 'salvaged:' or '') .. hash
    local some = redis.call('HMGET', name, unpack(fields, first, math.min(first + 999, #fields)))
    for index = 1, #some do texts[first + index - 1] = some[index] or 'null' end
  end
  return '[' .. table.concat(texts, ',') .. ']'
end

local waiters, needs_names, is_named = stored('waiters', names), {}, {}
for name in string.gmatch(waiters, '"needs": ?"([^"]*)"') do
  if not is_named[name] then needs_names[#needs_names + 1], is_named[name] = name, true end
end
answer.names, answer.needs_names = not input.names and names or nil, needs_names
return '{"waiters":' .. waiters .. ',"needs":' .. stored('needs', needs_names) .. ',' .. cjson.encode(answer):sub(2)
